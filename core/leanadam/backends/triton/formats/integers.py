"""Mirrors `leanadam/formats/integers.py`."""

import triton
import triton.language as tl

from leanadam.backends.triton import tiles
from leanadam.backends.triton.floats import ONE, from_bits, quotient, reciprocal
from leanadam.backends.triton.formats import codecs, signed
from leanadam.backends.triton.parts import Part
from leanadam.backends.triton.tiles import Tile
from leanadam.formats.buffers import AdamPair, Positive, Signed

_UNIT, _OCTAVE = tl.constexpr(1 << 24), tl.constexpr(1 << 23)


def _dithered_grid(bits: int) -> Part:
    return Part(encode=_encode_dithered, decode=_decode_dithered, bits=bits, noise_bits=24, limit=((1 << bits) - 1) / 2)


@triton.jit
def _encode_dithered(SELF: tl.constexpr, values: tl.tensor, inverse_scale: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """Above the code's own bits, the result may have any."""
    return ((values * (inverse_scale * _UNIT)).to(tl.int32) + (_UNIT // 2 - 1 - noise)) >> 24


@triton.jit
def _decode_dithered(SELF: tl.constexpr, codes: tl.tensor, scale: tl.tensor, noise: tl.tensor) -> tl.tensor:
    fixed = codes << (32 - SELF.bits) >> (8 - SELF.bits)
    return (fixed | noise).to(tl.float32) * (scale * (1 / _UNIT))


@triton.jit
def _fine_grid(least: tl.tensor) -> tl.tuple:
    """Each block's gap, and its floor."""
    span = tl.minimum(tl.maximum(ONE - 258 - least, 254), 254 * _OCTAVE // 8)
    per_octave = quotient(tl.full(span.shape, 254 * _OCTAVE, tl.int32), span)
    gap = tl.minimum(quotient(tl.full(span.shape, _OCTAVE - 1, tl.int32), per_octave) + 1, _OCTAVE // 8 - 1)
    return gap, ONE - gap * 254


@triton.jit
def _encode_fine(
    SELF: tl.constexpr, ratios: tl.tensor, gap: tl.tensor, floor: tl.tensor, noise: tl.tensor
) -> tl.tensor:
    position = (ratios - floor).to(tl.float32) * reciprocal(gap.to(tl.float32))
    return tl.minimum((position + from_bits(ONE + noise)).to(tl.int32), 255)


@triton.jit
def _decode_fine(SELF: tl.constexpr, codes: tl.tensor, gap: tl.tensor) -> tl.tensor:
    return (ONE - 255 * gap) + codes * gap


@triton.jit
def _coarse_grid(least: tl.tensor) -> tl.tuple:
    gap = tl.minimum(tl.maximum((ONE - 4 + 14 * 16 - 1 - least) // (14 * 16), 1), 3 * _OCTAVE // 2 // 16)
    return gap, ONE - gap * (14 * 16)


@triton.jit
def _encode_coarse(
    SELF: tl.constexpr, ratios: tl.tensor, gap: tl.tensor, floor: tl.tensor, noise: tl.tensor
) -> tl.tensor:
    position = (ratios - floor).to(tl.float32) * reciprocal((gap * 16).to(tl.float32))
    bend, draws = gap.to(tl.float32) * (1 / _OCTAVE), noise.to(tl.float32)
    bent = (draws * (bend * (1 / _OCTAVE / _OCTAVE)) + (1 - bend) * (1 / _OCTAVE)) * draws
    return tl.minimum((position + bent).to(tl.int32), 14) + 1


@triton.jit
def _decode_coarse(SELF: tl.constexpr, codes: tl.tensor, gap: tl.tensor) -> tl.tensor:
    return (ONE - 15 * 16 * gap) + codes * (gap * 16)


@triton.jit
def _load_shared_byte(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple) -> tl.tuple:
    both = tiles.load(tile, tensors[0], tl.int8).to(tl.int32)
    return both >> 4, both & 0xF


@triton.jit
def _store_shared_byte(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, first: tl.tensor, second: tl.tensor) -> None:
    tiles.store(tile, tensors[0], tl.uint8, (first << 4) | second)


_FINE = Part(grid=_fine_grid, encode=_encode_fine, decode=_decode_fine, noise_bits=23, octaves=32)
_COARSE = Part(grid=_coarse_grid, encode=_encode_coarse, decode=_decode_coarse, noise_bits=23, octaves=21)
_SHARED_BYTE = Part(load=_load_shared_byte, store=_store_shared_byte)

INT8 = {
    AdamPair: codecs.pair(_dithered_grid(8), _FINE, codecs.apart(tl.uint8)),
    Positive: codecs.positive(_FINE, tl.uint8),
    Signed: signed.CODEC,
}
INT4 = {AdamPair: codecs.pair(_dithered_grid(4), _COARSE, _SHARED_BYTE), Positive: INT8[Positive]}
