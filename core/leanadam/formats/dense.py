"""Formats that keep each moment as a plain float tensor, under torch's own names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from leanadam.formats.base import Format
from leanadam.formats.buffers import AdamPair, Buffers, Signed, moment_names
from leanadam.tensors.floats import bf16_from_bits, round_to_bf16, to_bits
from leanadam.tensors.noise import Noise
from leanadam.tensors.specs import TensorSpec

if TYPE_CHECKING:
    from leanadam.formats.stored import Stored


@dataclass(frozen=True, eq=False)
class Dense(Format):
    dtype: torch.dtype

    is_dense = True

    def specs(self, buffers: Buffers) -> tuple[TensorSpec, ...]:
        return tuple(TensorSpec(name, self.dtype, moments=(name,)) for name in moment_names(buffers))

    def decode(self, tile: Stored, noise: Noise) -> list[Tensor]:
        return [tile.tensors[name] for name in tile.coding.names]

    def encode(self, moments: Sequence[Tensor], tile: Stored, noise: Noise) -> None:
        for name, moment in zip(tile.coding.names, moments, strict=True):
            tile.tensors[name].copy_(moment)


class DenseBf16(Dense):
    """Rounded to nearest, `exp_avg_sq` would stop moving: a step changes it by less than half of bf16's spacing."""

    def decode(self, tile: Stored, noise: Noise) -> list[Tensor]:
        return [moment.float() for moment in super().decode(tile, noise)]

    def encode(self, moments: Sequence[Tensor], tile: Stored, noise: Noise) -> None:
        super().encode(rounded_to_bf16(moments, noise), tile, noise)


def rounded_to_bf16(moments: Sequence[Tensor], noise: Noise) -> list[Tensor]:
    """The first moment is the signed one. What is bf16 already keeps its bits, even if it is a NaN."""
    draws = [noise.for_exp_avg(), *[noise.for_exp_avg_sq()] * (len(moments) - 1)]
    return [
        torch.where(to_bits(moment) & 0xFFFF == 0, bf16_from_bits(to_bits(moment)), round_to_bf16(moment, bits))
        for moment, bits in zip(moments, draws, strict=True)
    ]


FP32 = Dense("fp32", {AdamPair: 1, Signed: 10}, torch.float32)
FP64 = Dense("fp64", {AdamPair: 2, Signed: 11}, torch.float64)
BF16 = DenseBf16("bf16", {AdamPair: 7, Signed: 12}, torch.bfloat16)
