"""Mirrors `leanadam/formats/dense.py`."""

import triton
import triton.language as tl

from leanadam.backends.triton import tiles
from leanadam.backends.triton.floats import round_to_bf16, to_bits


@triton.jit
def decode(tile: tl.tuple, DTYPE: tl.constexpr, AMSGRAD: tl.constexpr) -> tl.tuple:
    exp_avg, exp_avg_sq = tiles.load_floats(tile, 0, DTYPE), tiles.load_floats(tile, 1, DTYPE)
    return exp_avg, exp_avg_sq, tiles.load_floats(tile, 2, DTYPE) if AMSGRAD else exp_avg_sq


@triton.jit
def encode(tile: tl.tuple, moments: tl.tuple, noise: tl.tuple, DTYPE: tl.constexpr, AMSGRAD: tl.constexpr) -> None:
    for NUMBER in tl.static_range(3 if AMSGRAD else 2):
        if DTYPE == tl.bfloat16:
            tiles.store(tile, NUMBER, tl.int16, rounded_to_bf16(moments[NUMBER], noise[1] if NUMBER > 0 else noise[0]))
        else:
            tiles.store(tile, NUMBER, DTYPE, moments[NUMBER])


@triton.jit
def rounded_to_bf16(moment: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """The 16 bits."""
    bits = to_bits(moment)
    return tl.where((bits & 0xFFFF) == 0, bits >> 16, round_to_bf16(moment, noise))
