"""Mirrors `leanadam/formats/lossless.py`, on symbols that `pages.py` has unpacked and will pack again."""

import triton
import triton.language as tl

from leanadam.backends.triton import tiles
from leanadam.backends.triton.floats import from_bits, to_bits
from leanadam.backends.triton.formats.dense import rounded_to_bf16


@triton.jit
def decode(tile: tl.tuple, LOW: tl.constexpr, AMSGRAD: tl.constexpr) -> tl.tuple:
    """With `LOW`, the lower halves are kept."""
    PARTS: tl.constexpr = 3 if LOW else 2
    squares_high, middle, low = _load_parts(tile, PARTS, LOW)
    exp_avg_sq = from_bits((squares_high << 24) | (middle << 16) | low)
    symbols, middle, low = _load_parts(tile, 0, LOW)
    high = (symbols + squares_high) & 0xFF
    exp_avg = from_bits(((middle & 0x80) << 24) | (high << 23) | ((middle & 0x7F) << 16) | low)
    largest = exp_avg_sq
    if AMSGRAD:
        symbols, middle, low = _load_parts(tile, 2 * PARTS, LOW)
        largest = from_bits(((symbols + squares_high) << 24) | (middle << 16) | low)
    return exp_avg, exp_avg_sq, largest


@triton.jit
def encode(tile: tl.tuple, moments: tl.tuple, noise: tl.tuple, LOW: tl.constexpr, AMSGRAD: tl.constexpr) -> None:
    PARTS: tl.constexpr = 3 if LOW else 2
    bits = _pattern(moments[1], noise[1], LOW)
    squares_high = bits >> 24
    _store_parts(tile, PARTS, squares_high, bits >> 16, bits, LOW)
    bits = _pattern(moments[0], noise[0], LOW)
    _store_parts(tile, 0, (bits >> 23) - squares_high, ((bits >> 24) & 0x80) | ((bits >> 16) & 0x7F), bits, LOW)
    if AMSGRAD:
        bits = _pattern(moments[2], noise[1], LOW)
        _store_parts(tile, 2 * PARTS, (bits >> 24) - squares_high, bits >> 16, bits, LOW)


@triton.jit
def _pattern(moment: tl.tensor, noise: tl.tensor, LOW: tl.constexpr) -> tl.tensor:
    return to_bits(moment) if LOW else rounded_to_bf16(moment, noise) << 16


@triton.jit
def _load_parts(tile: tl.tuple, FIRST: tl.constexpr, LOW: tl.constexpr) -> tl.tuple:
    symbols, middle = tiles.load(tile, FIRST, tl.uint8).to(tl.int32), tiles.load(tile, FIRST + 1, tl.uint8).to(tl.int32)
    return symbols, middle, tiles.load(tile, FIRST + 2, tl.uint16).to(tl.int32) if LOW else tl.zeros_like(middle)


@triton.jit
def _store_parts(
    tile: tl.tuple, FIRST: tl.constexpr, symbols: tl.tensor, middle: tl.tensor, low: tl.tensor, LOW: tl.constexpr
) -> None:
    tiles.store(tile, FIRST, tl.uint8, symbols)
    tiles.store(tile, FIRST + 1, tl.uint8, middle)
    if LOW:
        tiles.store(tile, FIRST + 2, tl.uint16, low)
