"""Mirrors `leanadam/formats/lossless`. A block is a chunk of a page, and a list of pages is given as a directory.

Each step runs the kernel twice: once to measure the new pages, when it stores nothing else, and once to fill them.
"""

import triton
import triton.language as tl

from leanadam.backends.triton import noise, tiles
from leanadam.backends.triton.floats import from_bits, to_bits
from leanadam.backends.triton.formats.dense import rounded_to_bf16
from leanadam.backends.triton.formats.lossless import codec
from leanadam.backends.triton.parts import Part
from leanadam.backends.triton.tiles import Tile
from leanadam.formats.buffers import AdamPair, Buffer, Positive


@triton.jit
def _decode_pair(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple) -> tl.tuple:
    squares_high, middle, low = _load_parts(SELF, tile, tensors[SELF.parts :])
    exp_avg_sq = from_bits((squares_high << 24) | (middle << 16) | low)
    symbols, middle, low = _load_parts(SELF, tile, tensors)
    high = (symbols + squares_high) & 0xFF
    return from_bits(((middle & 0x80) << 24) | (high << 23) | ((middle & 0x7F) << 16) | low), exp_avg_sq


@triton.jit
def _encode_pair(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple, moments: tl.tuple) -> None:
    bits = _pattern(SELF, tile, moments[1], noise.POSITIVE)
    squares_high = bits >> 24
    _store_parts(SELF, tile, tensors[SELF.parts :], squares_high, bits >> 16, bits)
    bits = _pattern(SELF, tile, moments[0], noise.SIGNED)
    _store_parts(SELF, tile, tensors, (bits >> 23) - squares_high, ((bits >> 24) & 0x80) | ((bits >> 16) & 0x7F), bits)


@triton.jit
def _decode_positive(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple) -> tl.tuple:
    """Its symbols are relative to the top byte of the pair's `exp_avg_sq`."""
    symbols, middle, low = _load_parts(SELF, tile, tensors)
    return (from_bits(((symbols + (to_bits(earlier[1]) >> 24)) << 24) | (middle << 16) | low),)


@triton.jit
def _encode_positive(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple, moments: tl.tuple) -> None:
    bits, squares = _pattern(SELF, tile, moments[0], noise.POSITIVE), _pattern(SELF, tile, earlier[1], noise.POSITIVE)
    _store_parts(SELF, tile, tensors, (bits >> 24) - (squares >> 24), bits >> 16, bits)


@triton.jit
def _pattern(SELF: tl.constexpr, tile: Tile, values: tl.tensor, USE: tl.constexpr) -> tl.tensor:
    return to_bits(values) if SELF.keeps_low_half else rounded_to_bf16(values, noise.draw(tile, USE, 16)) << 16


@triton.jit
def _load_parts(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple) -> tl.tuple:
    """The symbols, the middle bytes and the lower halves of the moment whose tensors come first."""
    middle = tiles.load(tile, tensors[1], tl.uint8).to(tl.int32)
    low = tiles.load(tile, tensors[2], tl.uint16).to(tl.int32) if SELF.keeps_low_half else tl.zeros_like(middle)
    return tl.reshape(codec.unpack(tile, tensors[0]), middle.shape), middle, low


@triton.jit
def _store_parts(
    SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, symbols: tl.tensor, middle: tl.tensor, low: tl.tensor
) -> None:
    if codec.pack(tile, tensors[0], symbols & 0xFF):
        tiles.store(tile, tensors[1], tl.uint8, middle)
        if SELF.keeps_low_half:
            tiles.store(tile, tensors[2], tl.uint16, low)


def _codecs(keeps_low_half: bool) -> dict[type[Buffer], Part]:
    sizes = {"keeps_low_half": keeps_low_half, "parts": 2 + keeps_low_half}
    return {
        AdamPair: Part(decode=_decode_pair, encode=_encode_pair, **sizes),
        Positive: Part(decode=_decode_positive, encode=_encode_positive, **sizes),
    }


LOSSLESS, LOSSLESS_BF16 = _codecs(keeps_low_half=True), _codecs(keeps_low_half=False)
