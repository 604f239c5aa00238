"""Mirrors `leanadam/formats/blocks.py`. Floats that can't be negative are compared by their bits, which is faster."""

import triton
import triton.language as tl

from leanadam.backends.triton import tiles
from leanadam.backends.triton.floats import INFINITY, MAGNITUDE, ONE, divide, from_bits, reciprocal, to_bits
from leanadam.backends.triton.formats import codings
from leanadam.backends.triton.formats.codings import FP16, INT4, INT8
from leanadam.formats import blocks, codecs

_LEAST_PEAK, _GREATEST_PEAK, _LEAST_SCALE, _GREATEST_RATIO, _HEADROOM = map(
    tl.constexpr, (blocks.LEAST_PEAK, blocks.GREATEST_PEAK, blocks.LEAST_SCALE, blocks.GREATEST_RATIO, codecs.HEADROOM)
)
_GAP_BITS, _GAP_MASK = tl.constexpr(blocks.GAP_BITS), tl.constexpr((1 << blocks.GAP_BITS) - 1)


@triton.jit
def decode(tile: tl.tuple, noise: tl.tensor, FORMAT: tl.constexpr, AMSGRAD: tl.constexpr) -> tl.tuple:
    CODE: tl.constexpr = tl.uint16 if FORMAT == FP16 else tl.uint8
    SCALES: tl.constexpr = 1 if FORMAT == INT4 else 2
    first = tiles.load(tile, 0, CODE).to(tl.int32)
    if FORMAT == INT4:
        first, second = first >> 4, first & 0xF
    else:
        second = tiles.load(tile, 1, CODE).to(tl.int32)
    exp_avg_sq, root, scale = _decode_squares(second, tiles.load_scales(tile, SCALES), FORMAT)
    exp_avg = tl.where(second == 0, 0.0, codings.decode_signed(first, scale, noise, FORMAT) * root)
    largest = exp_avg_sq
    if AMSGRAD:
        codes, scales = tiles.load(tile, SCALES + 1, CODE).to(tl.int32), tiles.load_scales(tile, SCALES + 2)
        largest = _decode_squares(codes, scales, INT8 if FORMAT == INT4 else FORMAT)[0]
    return exp_avg, exp_avg_sq, largest


@triton.jit
def encode(tile: tl.tuple, moments: tl.tuple, noise: tl.tuple, FORMAT: tl.constexpr, AMSGRAD: tl.constexpr) -> None:
    CODE: tl.constexpr = tl.uint16 if FORMAT == FP16 else tl.uint8
    SCALES: tl.constexpr = 1 if FORMAT == INT4 else 2
    second, root, used, peak, gap = _encode_squares(moments[1], noise[1], FORMAT)

    ratios = divide(moments[0], root)
    ratios = tl.where(used & (tl.abs(ratios) < _GREATEST_RATIO), ratios, 0.0)
    scale = codings.signed_scale(from_bits(tiles.greatest(to_bits(ratios) & MAGNITUDE)), _HEADROOM, FORMAT)
    rounded = tl.where(scale < _LEAST_SCALE, 0, (to_bits(scale) >> (_GAP_BITS - 1)) + 1)
    inverse = tl.where(rounded == 0, 0.0, reciprocal(from_bits(rounded << (_GAP_BITS - 1))))
    first = codings.encode_signed(ratios, inverse, noise[0], FORMAT)

    if FORMAT == INT4:
        tiles.store(tile, 0, CODE, (first << 4) | second)
    else:
        tiles.store(tile, 0, CODE, first)
        tiles.store(tile, 1, CODE, second)
    tiles.store_scales(tile, SCALES, peak, gap | (rounded << _GAP_BITS))
    if AMSGRAD:
        codes, root, used, peak, gap = _encode_squares(moments[2], noise[1], INT8 if FORMAT == INT4 else FORMAT)
        tiles.store(tile, SCALES + 1, CODE, codes)
        tiles.store_scales(tile, SCALES + 2, peak, gap)


@triton.jit
def _rough_root(ratios: tl.tensor) -> tl.tensor:
    return from_bits((ratios >> 1) + (ONE >> 1))


@triton.jit
def _decode_squares(codes: tl.tensor, scales: tl.tuple, FORMAT: tl.constexpr) -> tl.tuple:
    peak, packed = scales
    ratios = codings.decode_ratios(codes, packed & _GAP_MASK, FORMAT)
    scale = from_bits(((packed >> _GAP_BITS) & 0xFFF) << (_GAP_BITS - 1))
    return tl.where(codes == 0, 0.0, from_bits(ratios) * from_bits(peak)), _rough_root(ratios), scale


@triton.jit
def _encode_squares(squares: tl.tensor, noise: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    bits = to_bits(squares)
    used = (bits > 0) & (bits < INFINITY)
    peak = tl.minimum(tl.maximum(from_bits(tiles.greatest(tl.where(used, bits, 0))), _LEAST_PEAK), _GREATEST_PEAK)
    ratios = tl.where(used, tl.minimum(to_bits(squares * reciprocal(peak)), ONE), ONE)
    gap, floor = codings.ratio_grid(tiles.least(ratios), FORMAT)
    ratios = tl.maximum(ratios, floor)
    codes = tl.where(used, codings.encode_ratios(ratios, gap, floor, noise, FORMAT), 0)
    return codes, _rough_root(ratios), used, to_bits(peak), gap
