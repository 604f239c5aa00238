"""Mirrors `leanadam/weights.py`. A mode's `tensors` are the addresses of the weights and of its extra bits."""

import triton
import triton.language as tl

from leanadam.backends.triton import noise, tiles
from leanadam.backends.triton.floats import (
    INFINITY,
    MAGNITUDE,
    from_bits,
    round_small,
    round_to_bf16,
    tamed_bits,
    to_bits,
)
from leanadam.backends.triton.parts import Part
from leanadam.backends.triton.tiles import Tile


@triton.jit
def _load_plain(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    return tiles.load_floats(tile, tensors[0], DTYPE)


@triton.jit
def _store_nearest(
    SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, DTYPE: tl.constexpr, values: tl.tensor
) -> tl.tensor:
    """Returns what it stored."""
    if DTYPE == tl.bfloat16:
        upper = round_to_bf16(values, 0x7FFF + ((to_bits(values) >> 16) & 1))  # ties go to even
        tiles.store(tile, tensors[0], tl.int16, upper)
        rounded = from_bits(upper << 16)
    else:
        tiles.store(tile, tensors[0], DTYPE, values)
        rounded = values.to(DTYPE).to(tl.float32)
    return rounded


@triton.jit
def _store_stochastic(
    SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, DTYPE: tl.constexpr, values: tl.tensor
) -> None:
    if DTYPE == tl.bfloat16:
        tiles.store(tile, tensors[0], tl.int16, round_to_bf16(values, noise.draw(tile, noise.WEIGHT, 16)))
    else:
        tiles.store(tile, tensors[0], DTYPE, round_small(values, noise.draw(tile, noise.WEIGHT, 13), 5, 10))


@triton.jit
def _load_kahan(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    values, error = tiles.load_floats(tile, tensors[0], DTYPE), tiles.load_floats(tile, tensors[1], tl.bfloat16)
    if DTYPE == tl.bfloat16:
        half_spacing = from_bits(tl.maximum(to_bits(values) & INFINITY, 1 << 23)) * (1 / 256)
    else:
        half_spacing = from_bits(tl.maximum(to_bits(values) & INFINITY, 113 << 23)) * (1 / 2048)
    return tl.where(tl.abs(error) <= half_spacing, values + error, values)


@triton.jit
def _store_kahan(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, DTYPE: tl.constexpr, values: tl.tensor) -> None:
    error = values - _store_nearest(SELF, tile, tensors, DTYPE, values)
    tiles.store(tile, tensors[1], tl.int16, round_to_bf16(error, noise.draw(tile, noise.WEIGHT, 16)))


@triton.jit
def _load_remainder(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    bits = to_bits(tiles.load_floats(tile, tensors[0], DTYPE))
    remainder, magnitude = tiles.load(tile, tensors[1], SELF.dtype).to(tl.int32) << SELF.dropped_bits, bits & MAGNITUDE
    return from_bits(bits + tl.where((magnitude == 0) | (magnitude >= INFINITY), 0, remainder))


@triton.jit
def _store_remainder(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, DTYPE: tl.constexpr, values: tl.tensor) -> None:
    bits = tamed_bits(values)
    if SELF.dropped_bits > 0:
        bits += noise.draw(tile, noise.WEIGHT, SELF.dropped_bits)
    tiles.store(tile, tensors[0], tl.int16, (bits + 0x8000) >> 16)
    tiles.store(tile, tensors[1], SELF.dtype, bits >> SELF.dropped_bits)


MODES = {
    "wide": Part(load=_load_plain, store=_store_nearest),
    "nearest": Part(load=_load_plain, store=_store_nearest),
    "stochastic": Part(load=_load_plain, store=_store_stochastic),
    "kahan": Part(load=_load_kahan, store=_store_kahan),
    "residual": Part(load=_load_remainder, store=_store_remainder, dtype=tl.int8, dropped_bits=8),
    "exact": Part(load=_load_remainder, store=_store_remainder, dtype=tl.int16, dropped_bits=0),
}
