"""Shifts for Ascend, whose Atlas A2 and A3 have no vector kernel for them.

CANN runs both shifts on the card's few general processors, and multiplication and floor division on its vector cores.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from leanadam.tensors.floats import ONE, from_bits


def fast_shifts(device: torch.device) -> AbstractContextManager[Any]:
    """Inside it, `<<` and `>>` give the same bits by the operations that suit the device."""
    return _ShiftsByArithmetic() if device.type == "npu" else contextlib.nullcontext()


class _ShiftsByArithmetic(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__lshift__:
            return args[0] * _power_of_two(args[1])
        if func is Tensor.__rlshift__:
            return args[1] * _power_of_two(args[0])
        if func is Tensor.__rshift__:
            return args[0] // _power_of_two(args[1])
        return func(*args, **(kwargs or {}))


def _power_of_two(exponent: Tensor | int) -> Tensor | int:
    """A tensor is int32, and at most 30."""
    return 1 << exponent if isinstance(exponent, int) else from_bits(exponent * 2**23 + ONE).int()
