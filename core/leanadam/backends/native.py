"""The `native` backend: hands tensors to the CPU kernel through DLPack, so that it can check them without torch."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from leanadam.backends.base import Work
from leanadam.choices import one_of

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Without this interface each tensor costs a capsule, which only many small tensors will notice.
_TENSOR_CLASS = Tensor if "dlpack_exchange_api" in repr(getattr(Tensor, "__dlpack_c_exchange_api__", "")) else None


class NativeBackend:
    """Raises ImportError if the kernel was not built or does not load."""

    def __init__(self) -> None:
        self._kernel: Any = importlib.import_module("leanadam._native")
        self._isa = _choose_isa(self._kernel.instruction_sets())
        self.name = f"native ({self._isa})"

    def update(self, batch: Sequence[Work]) -> None:
        requests: list[tuple[Any, ...]] = [
            (weights, grad, plan.tensors_of(tensors), *plan.kernel, layout.columns, seed, stream, step, first, scalars)
            for weights, grad, (plan, layout, tensors, seed, stream, step, first), scalars in batch
        ]
        if _TENSOR_CLASS is None:
            requests = [(to_dlpack(r[0]), to_dlpack(r[1]), tuple(map(to_dlpack, r[2])), *r[3:]) for r in requests]
        self._kernel.update(self._isa, torch.get_num_threads(), _TENSOR_CLASS, requests)

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        items = list(tensors if _TENSOR_CLASS else map(to_dlpack, tensors))
        sums = self._kernel.sum_squares(self._isa, torch.get_num_threads(), _TENSOR_CLASS, items, finite_only)
        return torch.tensor(sums, dtype=torch.float64, device="cpu").view(-1, 2)


def _choose_isa(runnable: Sequence[str]) -> str:
    """`runnable` is what this build holds and this processor can run, best first."""
    forced = os.environ.get("LEANADAM_ISA", "").strip()
    if not forced:
        return runnable[0]
    return one_of("LEANADAM_ISA for this processor", forced.lower().replace("-", ""), runnable)
