"""The integer formats: a linear grid for the first moment and a logarithmic one for the second.

The range of each block's logarithmic grid, with a code kept for zero, follows AL8 (arXiv 2608.22322); rounding on it
stochastically follows SOLO (arXiv 2505.00347); the replayed dither follows BReD (arXiv 2611.33951).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from leanadam.formats.blocks import BlockFormat, BlockNoise, scales_spec
from leanadam.formats.buffers import AdamPair, Buffer, Positive, Signed
from leanadam.formats.codecs import PairCodec, PositiveCodec
from leanadam.formats.signed import SignedCodec
from leanadam.tensors.floats import ONE, from_bits
from leanadam.tensors.specs import TensorSpec

UNIT = 1 << 24  # one step of the linear grid, in the fixed point that the dither is added in
_OCTAVE = 1 << 23  # in fp32 bit patterns


@dataclass(frozen=True)
class DitheredGrid:
    """Two's complement codes. Decoding undoes the dither that encoding added, which halves the error's variance."""

    bits: int
    largest_decay: float

    @property
    def limit(self) -> float:
        return ((1 << self.bits) - 1) / 2

    def encode(self, values: Tensor, inverse_scale: Tensor, noise: Tensor) -> Tensor:
        fixed = (values * (inverse_scale * UNIT)).int()
        return ((fixed + (UNIT // 2 - 1 - noise)) >> 24) & ((1 << self.bits) - 1)

    def decode(self, codes: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
        fixed = (codes << (32 - self.bits)) >> (8 - self.bits)
        return (fixed | noise).float() * (scale * (1 / UNIT))


class FineLogGrid:
    """255 levels, evenly spaced in the bit pattern, a cheap logarithm, from about the block's least ratio up to 1.

    An octave holds a whole number of them. The pattern is then linear in the value between any two neighbours, so
    rounding the pattern is unbiased. Past 32 octaves ratios get the lowest level: their steps shrink and never grow.
    """

    steps, octaves = 254, 32

    def gap(self, least: Tensor) -> Tensor:
        # A ratio on the lowest level must not widen the grid, though the spacing was rounded up.
        span = (ONE - (self.steps + 4) - least).clamp(self.steps, self.steps * _OCTAVE // 8)
        per_octave = torch.full_like(span, self.steps * _OCTAVE) // span
        return ((per_octave + (_OCTAVE - 1)) // per_octave).clamp(max=_OCTAVE // 8 - 1)

    def floor(self, gap: Tensor) -> Tensor:
        return ONE - gap * self.steps

    def encode(self, ratios: Tensor, gap: Tensor, noise: Tensor) -> Tensor:
        position = (ratios - self.floor(gap)).float() * gap.float().reciprocal()
        return (position + from_bits(noise | ONE)).int().clamp(max=self.steps + 1)

    def decode(self, codes: Tensor, gap: Tensor) -> Tensor:
        return ONE + (codes - (self.steps + 1)) * gap


class CoarseLogGrid:
    """15 levels, evenly spaced in the bit pattern from the block's least ratio up to 1, over at most 21 octaves.

    Levels this far apart can't be unbiased both in the value and in the step, which goes by its inverse root. Rounding
    without bias in the value makes steps up to 10% too long, and in its logarithm 2.5% too short. So the noise is bent
    a little, to round without bias in about the sixth root.
    """

    steps, octaves = 14, 21
    unit = 16  # of `gap`, in the bit pattern

    def gap(self, least: Tensor) -> Tensor:
        # The least ratio lands on the grid, where rounding can't move it, and with it every other level, at random.
        # The few units of slack keep fp32's own rounding from doing the same.
        per_gap = self.steps * self.unit
        return ((ONE - 4 + per_gap - 1 - least) // per_gap).clamp(1, 3 * _OCTAVE // 2 // self.unit)

    def floor(self, gap: Tensor) -> Tensor:
        return ONE - gap * (self.unit * self.steps)

    def encode(self, ratios: Tensor, gap: Tensor, noise: Tensor) -> Tensor:
        position = (ratios - self.floor(gap)).float() * (gap * self.unit).float().reciprocal()
        bend, draws = gap.float() * (1 / _OCTAVE), noise.float()
        bent = (draws * (bend * (1 / _OCTAVE**2)) + (1 - bend) * (1 / _OCTAVE)) * draws  # from 0 to 1
        return (position + bent).int().clamp(max=self.steps) + 1

    def decode(self, codes: Tensor, gap: Tensor) -> Tensor:
        return ONE + (codes - (self.steps + 1)) * (gap * self.unit)


class SharedByte(PairCodec):
    """An element's two 4-bit codes share a byte, so that codes have the parameter's shape and shard as it does."""

    def specs(self, buffer: Buffer, format_name: str) -> tuple[TensorSpec, ...]:
        return TensorSpec(f"moments_{format_name}", torch.uint8, moments=buffer.names), scales_spec("scales", buffer)

    def decode(self, codes: Sequence[Tensor], scales: Tensor, noise: BlockNoise) -> list[Tensor]:
        return super().decode([codes[0] >> 4, codes[0] & 0xF], scales, noise)

    def encode(self, moments: Sequence[Tensor], noise: BlockNoise) -> tuple[list[Tensor], Tensor]:
        (first, second), scales = super().encode(moments, noise)
        return [(first << 4) | second], scales


INT8 = BlockFormat(
    "int8",
    {AdamPair: 3, Signed: 13},
    default_block_size=256,
    codecs={
        AdamPair: PairCodec(DitheredGrid(bits=8, largest_decay=0.9999), FineLogGrid()),
        Positive: PositiveCodec(FineLogGrid()),
        Signed: SignedCodec(),
    },
)
INT4 = BlockFormat(
    "int4",
    {AdamPair: 4},
    default_block_size=128,
    codecs={
        AdamPair: SharedByte(DitheredGrid(bits=4, largest_decay=0.98), CoarseLogGrid()),
        # A maximum forgets no rounding error, unlike an average, and it has no byte to share.
        Positive: PositiveCodec(FineLogGrid()),
    },
    known_gains={Positive: 0.8},  # the maximum keeps the highest swing of the second moment's rounding noise
)
