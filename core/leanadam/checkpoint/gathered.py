"""Entries that FSDP1 can gather and split again: tensors of one dtype, each in its parameter's shape.

So moments are decoded, and the weights' extra bits are written as numbers, which fp32 holds exactly.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanadam.state.source import Source
from leanadam.state.values import read_tensor
from leanadam.tensors.specs import TensorSpec
from leanadam.weights import WEIGHT_MODES, WeightMode

_MODES_BY_KEY = {f"{mode.name}_bits": mode for mode in WEIGHT_MODES.values() if mode.specs}


def bits_as_numbers(mode: WeightMode, extra_bits: Mapping[str, Tensor], shape: tuple[int, ...]) -> dict[str, Tensor]:
    """Zeros, if there are none yet."""
    return {
        f"{mode.name}_bits": extra_bits[spec.name].cpu().flatten().view(_number_type(spec)).float().view(shape)
        if spec.name in extra_bits
        else torch.zeros(shape, dtype=torch.float32, device="cpu")
        for spec in mode.specs
    }


def name_weight_modes(state_dict: Mapping[str, Any]) -> None:
    """In place of `"auto"`, so that a load which leaves the extra bits behind can tell that there were some."""
    for group in (group for group in state_dict["param_groups"] if group["weights"] == "auto"):
        keys = (key for number in group["params"] for key in state_dict["state"].get(number, ()))
        group["weights"] = next((_MODES_BY_KEY[key].name for key in keys if key in _MODES_BY_KEY), "auto")


def without_bits(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key not in _MODES_BY_KEY}


def with_bits(source: Source, entry: Mapping[str, Any], shape: tuple[int, ...]) -> Source:
    for key, mode in ((key, mode) for key, mode in _MODES_BY_KEY.items() if key in entry):
        (spec,), numbers = mode.specs, read_tensor(key, entry[key], shape, (torch.float32,))
        bits = numbers.to(_number_type(spec)).flatten().view(spec.dtype)
        bits = bits.view(shape if spec.width == 1 else (*shape, spec.width))
        source = source._replace(weights=mode, extra_bits={spec.name: bits})
    return source


def _number_type(spec: TensorSpec) -> torch.dtype:
    return torch.int16 if spec.width == 2 else spec.dtype
