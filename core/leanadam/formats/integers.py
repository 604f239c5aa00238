"""The integer formats: a linear grid for the first moment and a logarithmic one for the second.

The range of each block's logarithmic grid, with a code kept for zero, follows AL8 (arXiv 2608.22322); rounding on it
stochastically follows SOLO (arXiv 2505.00347); the replayed dither follows BReD (arXiv 2611.33951).
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from leanadam.floats import ONE, from_bits
from leanadam.formats.blocks import BlockFormat

_UNIT = 1 << 24  # one step of the linear grid, in the fixed point that the dither is added in
_OCTAVE = 1 << 23  # in fp32 bit patterns


@dataclass(frozen=True)
class DitheredGrid:
    """Two's complement codes. Decoding undoes the dither that encoding added, which halves the error's variance."""

    bits: int
    largest_beta1: float

    @property
    def limit(self) -> float:
        return ((1 << self.bits) - 1) / 2

    def encode(self, values: Tensor, inverse_scale: Tensor, noise: Tensor) -> Tensor:
        fixed = (values * (inverse_scale * _UNIT)).int()
        return ((fixed + (_UNIT // 2 - 1 - noise)) >> 24) & ((1 << self.bits) - 1)

    def decode(self, codes: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
        fixed = (codes << (32 - self.bits)) >> (8 - self.bits)
        return (fixed | noise).float() * (scale * (1 / _UNIT))


class FineLogGrid:
    """255 levels, evenly spaced in the bit pattern, a cheap logarithm, from about the block's least ratio up to 1.

    An octave holds a whole number of them. The pattern is then linear in the value between any two neighbours, so
    rounding the pattern is unbiased. Past 32 octaves ratios get the lowest level: their steps shrink and never grow.
    """

    steps = 254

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


INT8 = BlockFormat("int8", 3, 256, DitheredGrid(bits=8, largest_beta1=0.9999), FineLogGrid())
