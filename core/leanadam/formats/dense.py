"""Formats that keep each moment as a plain float tensor, under torch's own names."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from leanadam.formats.base import Format, StateTile, moment_names
from leanadam.layout import TensorSpec
from leanadam.noise import Noise
from leanadam.rules import Moments


@dataclass(frozen=True, eq=False)
class Dense(Format):
    dtype: torch.dtype

    def specs(self, amsgrad: bool) -> tuple[TensorSpec, ...]:
        return tuple(TensorSpec(name, self.dtype, moments=(name,)) for name in moment_names(amsgrad))

    def decode(self, state: StateTile, noise: Noise) -> Moments:
        return Moments(*(state.tensors[name] for name in moment_names(state.amsgrad)))

    def encode(self, moments: Moments, state: StateTile, noise: Noise) -> None:
        for name in moment_names(state.amsgrad):
            state.tensors[name].copy_(getattr(moments, name))


FP32 = Dense("fp32", 1, torch.float32)
FP64 = Dense("fp64", 2, torch.float64)
