"""Mirrors `leanadam/formats/signed.py`. Magnitudes go by their bit patterns."""

import triton
import triton.language as tl

from leanadam.backends.triton import noise, tiles
from leanadam.backends.triton.floats import MAGNITUDE, ONE, from_bits, reciprocal, to_bits
from leanadam.backends.triton.formats import outliers
from leanadam.backends.triton.parts import Part
from leanadam.backends.triton.tiles import Tile
from leanadam.formats import blocks, signed
from leanadam.formats.outliers import GREATEST_LEAP

_TOP_CODE, _SIGN_BIT, _SLACK = map(tl.constexpr, (signed.TOP_CODE, signed.SIGN_BIT, signed.SLACK))
_LEAST_SHIFT, _GREATEST_SHIFT = tl.constexpr(signed.LEAST_SHIFT), tl.constexpr(signed.GREATEST_SHIFT)
_LEAST_PEAK, _GREATEST_PEAK, _GREATEST_LEAP = map(
    tl.constexpr, (blocks.LEAST_PEAK, blocks.GREATEST_PEAK, GREATEST_LEAP)
)


@triton.jit
def _decode(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple) -> tl.tuple:
    codes = tiles.load(tile, tensors[0], tl.int8).to(tl.int32)
    magnitudes = _decode_magnitudes(codes & _TOP_CODE, tiles.load_scales(tile, tensors[1]))
    return (from_bits(to_bits(magnitudes) | (codes & ~MAGNITUDE)),)


@triton.jit
def _encode(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple, moments: tl.tuple) -> None:
    old_peak = _decode_magnitudes(_TOP_CODE, tiles.load_scales(tile, tensors[1]))
    bits = tl.where(tl.abs(moments[0]) <= _GREATEST_PEAK, to_bits(moments[0]), 0)
    magnitudes = bits & MAGNITUDE
    greatest = tiles.greatest(magnitudes)
    if tiles.anywhere(tile, from_bits(greatest) > old_peak * _GREATEST_LEAP):
        cap = outliers.cap(magnitudes, greatest, to_bits(old_peak))
        magnitudes, greatest = tl.minimum(magnitudes, cap), tl.minimum(greatest, cap)

    peak = tl.maximum(from_bits(greatest), _LEAST_PEAK)
    shift = _choose_shift(magnitudes, peak)
    inverse = (from_bits((_TOP_CODE << shift) + (ONE - _SLACK)) - 1) * reciprocal(peak)
    draws = noise.draw(tile, noise.SIGNED, _GREATEST_SHIFT) & ((1 << shift) - 1)
    codes = (to_bits(from_bits(magnitudes) * inverse + 1) - ONE + draws) >> shift
    tiles.store(tile, tensors[0], tl.uint8, codes | ((bits >> 24) & _SIGN_BIT))
    tiles.store_scales(tile, tensors[1], to_bits(reciprocal(inverse)), shift)


@triton.jit
def _decode_magnitudes(codes: tl.tensor, scales: tl.tuple) -> tl.tensor:
    return (from_bits(codes * (1 << scales[1]) + ONE) - 1) * from_bits(scales[0])


@triton.jit
def _choose_shift(magnitudes: tl.tensor, peak: tl.tensor) -> tl.tensor:
    count = tiles.total(tl.minimum(magnitudes, 1))
    depth = (to_bits(peak) >> 20) * count - tiles.total(magnitudes >> 20)
    shift = tl.full(count.shape, _LEAST_SHIFT, tl.int32)
    for wider in tl.static_range(_GREATEST_SHIFT - _LEAST_SHIFT):
        shift += (depth > count * (16 << wider)).to(tl.int32)
    return shift


CODEC = Part(decode=_decode, encode=_encode)
