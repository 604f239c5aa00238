"""Mirrors `leanadam/formats/outliers.py`. Few tiles ever get here."""

import triton
import triton.language as tl

from leanadam.backends.triton import tiles
from leanadam.backends.triton.floats import INFINITY, from_bits, to_bits
from leanadam.formats import blocks, outliers

_MOST_OUTLIERS, _GREATEST_LEAP = tl.constexpr(outliers.MOST_OUTLIERS), tl.constexpr(outliers.GREATEST_LEAP)
_LEAST_PEAK = tl.constexpr(blocks.LEAST_PEAK)


@triton.jit
def cap(magnitudes: tl.tensor, greatest: tl.tensor, old_peak: tl.tensor) -> tl.tensor:
    """Each block's. All are bit patterns of finite values, and zeros among the magnitudes don't count."""
    ordinary = greatest
    for _ in range(_MOST_OUTLIERS):
        count = tiles.total((magnitudes >= ordinary).to(tl.int32))
        following = tiles.greatest(tl.where(magnitudes < ordinary, magnitudes, 0))
        ordinary = tl.where(count <= _MOST_OUTLIERS, following, ordinary)
    limit = tl.maximum(from_bits(tl.maximum(old_peak, ordinary)), _LEAST_PEAK) * _GREATEST_LEAP
    return tl.where(ordinary == 0, INFINITY, to_bits(limit))
