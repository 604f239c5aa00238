"""The float formats: each code is a real 8-bit or 16-bit float, made with integer operations that any device has.

fp8 spends its bits where the block's scales leave them useful. The first moment, already divided by the root of the
second, needs little range and is E3M4. The second needs much range and no sign, and is unsigned E5M3.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from leanadam.formats.blocks import BlockFormat
from leanadam.formats.buffers import AdamPair, Positive
from leanadam.formats.codecs import PairCodec, PositiveCodec
from leanadam.tensors.floats import HALF, ONE, SmallFloat

_BASE = ONE - (30 << 23)  # a ratio of 1 gets fp16's greatest exponent


@dataclass(frozen=True)
class SignedFloat:
    type: SmallFloat
    limit: float
    largest_decay: float

    def encode(self, values: Tensor, inverse_scale: Tensor, noise: Tensor) -> Tensor:
        return self.type.encode(values * inverse_scale, noise)

    def decode(self, codes: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
        return self.type.decode(codes) * scale


@dataclass(frozen=True)
class RatioFloat:
    """`ratio * 2**15` as a normal float with five exponent bits and no sign. The grid is the same in every block."""

    mantissa_bits: int
    octaves = 29

    def gap(self, least: Tensor) -> Tensor:
        return torch.zeros_like(least)

    def floor(self, gap: Tensor) -> Tensor:
        return torch.full_like(gap, _BASE + (1 << 23))

    def encode(self, ratios: Tensor, gap: Tensor, noise: Tensor) -> Tensor:
        dropped = 23 - self.mantissa_bits
        return (ratios - _BASE + (noise & ((1 << dropped) - 1))) >> dropped

    def decode(self, codes: Tensor, gap: Tensor) -> Tensor:
        return (codes << (23 - self.mantissa_bits)) + _BASE


FP8 = BlockFormat(
    "fp8",
    {AdamPair: 5},
    default_block_size=256,
    codecs={
        AdamPair: PairCodec(SignedFloat(SmallFloat(3, 4), 15.5, largest_decay=0.999), RatioFloat(3)),
        Positive: PositiveCodec(RatioFloat(3)),
    },
    known_gains={Positive: 0.85},  # the maximum keeps the highest swing of the second moment's rounding noise
)
FP16 = BlockFormat(
    "fp16",
    {AdamPair: 6},
    default_block_size=256,
    codecs={
        AdamPair: PairCodec(SignedFloat(HALF, 65504.0, largest_decay=1.0), RatioFloat(10), code_bytes=2),
        Positive: PositiveCodec(RatioFloat(10), code_bytes=2),
    },
)
