"""Formats that keep each moment as a plain float tensor, under torch's own names."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from leanadam.floats import bf16_from_bits, round_to_bf16, to_bits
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


class DenseBf16(Dense):
    """Rounded to nearest, `exp_avg_sq` would stop moving: a step changes it by less than half of bf16's spacing."""

    def decode(self, state: StateTile, noise: Noise) -> Moments:
        return Moments(*(state.tensors[name].float() for name in moment_names(state.amsgrad)))

    def encode(self, moments: Moments, state: StateTile, noise: Noise) -> None:
        super().encode(Moments(*rounded_to_bf16(moments, noise)), state, noise)


def rounded_to_bf16(moments: Moments, noise: Noise) -> list[Tensor]:
    """What is bf16 already keeps its bits, even if it is a NaN."""
    square_noise = noise.for_exp_avg_sq()
    return [
        torch.where(to_bits(moment) & 0xFFFF == 0, bf16_from_bits(to_bits(moment)), round_to_bf16(moment, bits))
        for moment, bits in zip(moments.present(), (noise.for_exp_avg(), square_noise, square_noise), strict=False)
    ]


FP32 = Dense("fp32", 1, torch.float32)
FP64 = Dense("fp64", 2, torch.float64)
BF16 = DenseBf16("bf16", 7, torch.bfloat16)
