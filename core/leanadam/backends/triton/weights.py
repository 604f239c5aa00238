"""Mirrors `leanadam/weights.py`."""

import triton
import triton.language as tl

from leanadam import weights as modes
from leanadam.backends.triton import tiles
from leanadam.backends.triton.floats import (
    INFINITY,
    MAGNITUDE,
    from_bits,
    round_small,
    round_to_bf16,
    tamed_bits,
    to_bits,
)

WEIGHTS, EXTRA_BITS = tl.constexpr(0), tl.constexpr(1)
"""Their numbers among the tile's addresses."""

STOCHASTIC, KAHAN, RESIDUAL, EXACT = (
    tl.constexpr(mode.id) for mode in (modes.STOCHASTIC, modes.KAHAN, modes.RESIDUAL, modes.EXACT)
)


@triton.jit
def load(tile: tl.tuple, MODE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    values = tiles.load_floats(tile, WEIGHTS, DTYPE)
    if MODE == KAHAN:
        error, binade = tiles.load_floats(tile, EXTRA_BITS, tl.bfloat16), to_bits(values) & INFINITY
        if DTYPE == tl.bfloat16:
            half_spacing = from_bits(tl.maximum(binade, 1 << 23)) * (1 / 256)
        else:
            half_spacing = from_bits(tl.maximum(binade, 113 << 23)) * (1 / 2048)
        values = tl.where(tl.abs(error) <= half_spacing, values + error, values)
    elif MODE == RESIDUAL:
        values = _with_remainder(values, tiles.load(tile, EXTRA_BITS, tl.int8).to(tl.int32) << 8)
    elif MODE == EXACT:
        values = _with_remainder(values, tiles.load(tile, EXTRA_BITS, tl.int16).to(tl.int32))
    return values


@triton.jit
def store(tile: tl.tuple, values: tl.tensor, noise: tl.tensor, MODE: tl.constexpr, DTYPE: tl.constexpr) -> None:
    if MODE == RESIDUAL:
        bits = tamed_bits(values) + (noise & 0xFF)
        tiles.store(tile, WEIGHTS, tl.int16, (bits + 0x8000) >> 16)
        tiles.store(tile, EXTRA_BITS, tl.int8, bits >> 8)
    elif MODE == EXACT:
        bits = tamed_bits(values)
        tiles.store(tile, WEIGHTS, tl.int16, (bits + 0x8000) >> 16)
        tiles.store(tile, EXTRA_BITS, tl.int16, bits)
    else:
        if DTYPE == tl.bfloat16:
            to_nearest_even = 0x7FFF + ((to_bits(values) >> 16) & 1)
            upper = round_to_bf16(values, noise if MODE == STOCHASTIC else to_nearest_even)
            tiles.store(tile, WEIGHTS, tl.int16, upper)
            rounded = from_bits(upper << 16)
        else:
            rounded = (round_small(values, noise, 5, 10) if MODE == STOCHASTIC else values).to(DTYPE)
            tiles.store(tile, WEIGHTS, DTYPE, rounded)
        if MODE == KAHAN:
            tiles.store(tile, EXTRA_BITS, tl.int16, round_to_bf16(values - rounded.to(tl.float32), noise))


@triton.jit
def _with_remainder(values: tl.tensor, remainder: tl.tensor) -> tl.tensor:
    bits = to_bits(values)
    magnitude = bits & MAGNITUDE
    return from_bits(bits + tl.where((magnitude == 0) | (magnitude >= INFINITY), 0, remainder))
