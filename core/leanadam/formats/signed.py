"""int8's codec for a momentum alone, which has no second moment to be stored relative to.

A code is a sign and a 7-bit float, moved down so that it starts at zero. The grid is thus linear near zero and
logarithmic above, as in mu-law companding. Each block splits the seven bits between exponent and mantissa by how far
its greatest magnitude lies above their geometric mean: an even block gets a fine grid, and an uneven one a grid that
reaches its small values. Rounding may take a value to zero, but never changes its sign.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from leanadam.formats.blocks import GREATEST_PEAK, LEAST_PEAK, BlockNoise, code_spec, scales_spec
from leanadam.formats.buffers import Buffer
from leanadam.formats.outliers import outlier_cap
from leanadam.tensors.floats import ONE, from_bits, to_bits
from leanadam.tensors.specs import TensorSpec

TOP_CODE, SIGN_BIT = 127, 128
LEAST_SHIFT, GREATEST_SHIFT = 17, 21
"""The bits of fp32's mantissa that a block's codes drop. The codes then span from 2 to 32 octaves."""
SLACK = 8  # in the bit pattern: keeps fp32's own rounding from carrying the peak past the top code


class SignedCodec:
    """A block's two words are its scale and its shift."""

    largest_decay = 0.999

    def specs(self, buffer: Buffer, format_name: str) -> tuple[TensorSpec, ...]:
        (name,) = buffer.names
        return code_spec(name, format_name, 1), scales_spec(f"{name}_scales", buffer)

    def decode(self, codes: Sequence[Tensor], scales: Tensor, noise: BlockNoise) -> list[Tensor]:
        magnitudes = _decode_magnitudes(codes[0] & TOP_CODE, scales)
        return [from_bits(to_bits(magnitudes) | ((codes[0] & SIGN_BIT) << 24))]

    def encode(self, moments: Sequence[Tensor], noise: BlockNoise) -> tuple[list[Tensor], Tensor]:
        values = _storable(moments[0])
        magnitudes = values.abs()
        peak = magnitudes.amax(1, keepdim=True).clamp(min=LEAST_PEAK)
        shift = _choose_shift(magnitudes, peak)
        inverse = (from_bits((TOP_CODE << shift) + (ONE - SLACK)) - 1) * peak.reciprocal()
        draws = noise.for_exp_avg() & ((1 << shift) - 1)
        codes = (to_bits(magnitudes * inverse + 1) - ONE + draws) >> shift
        return [codes | ((to_bits(values) >> 24) & SIGN_BIT)], torch.cat([to_bits(inverse.reciprocal()), shift], dim=1)

    def limit_outliers(self, moments: Sequence[Tensor], old_scales: Tensor) -> list[Tensor]:
        values = _storable(moments[0])
        cap = outlier_cap(values.abs(), _decode_magnitudes(TOP_CODE, old_scales))
        return [values.clamp(-cap, cap)]

    def is_sound(self, scales: Tensor) -> Tensor:
        scale, shift = scales.view(-1, 2).chunk(2, dim=1)
        peak = _decode_magnitudes(TOP_CODE, scales)
        return (shift >= 0) & (shift <= GREATEST_SHIFT) & (scale >= 0) & (peak <= 2 * GREATEST_PEAK)


def _storable(values: Tensor) -> Tensor:
    """A value that is not finite, or nearly not, is stored as zero, so that it stays out of its block's scale."""
    return torch.where(values.abs() <= GREATEST_PEAK, values, 0)


def _decode_magnitudes(codes: Tensor | int, scales: Tensor) -> Tensor:
    scale, shift = scales.view(-1, 2).split(1, dim=1)
    return (from_bits((codes << shift) + ONE) - 1) * from_bits(scale)


def _choose_shift(magnitudes: Tensor, peak: Tensor) -> Tensor:
    """The least whose octaves reach from the peak down to the geometric mean of the magnitudes that are not zero."""
    count = (to_bits(magnitudes) > 0).sum(1, keepdim=True, dtype=torch.int32)
    # A bit pattern's top 12 bits are a logarithm, in eighths of an octave. Their sum is the same in any order.
    depth = (to_bits(peak) >> 20) * count - (to_bits(magnitudes) >> 20).sum(1, keepdim=True, dtype=torch.int32)
    shift = torch.full_like(count, LEAST_SHIFT)
    for octaves in (2, 4, 8, 16):
        shift += depth > count * (8 * octaves)
    return shift
