"""The options that concern a whole optimizer and are never saved, checked."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, get_args

import torch

from leanadam.choices import number, one_of
from leanadam.placement import Settings

GradientsName = Literal["keep", "offload", "release"]
AccumulateName = Literal["fp32", "bf16"]

NO_CLIPPING = "gradients='release' updates weights before the norm is known, and so can't clip: use 'offload'."


class StepSettings(NamedTuple):
    backend: str
    gradients: str
    accumulate_in: str
    max_grad_norm: float | None
    process_group: Any
    placement: Settings

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.float32 if self.accumulate_in == "fp32" else torch.bfloat16

    def checked(self) -> StepSettings:
        gradients = one_of("gradients", self.gradients, get_args(GradientsName))
        accumulate_in = one_of("accumulate_in", self.accumulate_in, get_args(AccumulateName))
        if accumulate_in != "fp32" and gradients != "offload":
            raise ValueError(f"accumulate_in is for gradients='offload', not '{gradients}'.")
        if self.max_grad_norm is not None and gradients == "release":
            raise ValueError(NO_CLIPPING)
        return self._replace(
            gradients=gradients,
            accumulate_in=accumulate_in,
            max_grad_norm=None if self.max_grad_norm is None else norm_limit("max_grad_norm", self.max_grad_norm),
            placement=self.placement.checked(offloads_gradients=gradients == "offload"),
        )


def norm_limit(option: str, value: float) -> float:
    if value == math.inf:  # takes the norm, and skips non-finite steps, without clipping
        return value
    if number(option, value) == 0:
        raise ValueError(f"Invalid {option}: 0 would zero every gradient. Use None or inf for no clipping.")
    return float(value)
