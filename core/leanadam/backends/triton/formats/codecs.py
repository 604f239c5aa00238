"""Mirrors `leanadam/formats/codecs.py`. Floats that can't be negative are compared by their bits, which is faster."""

import triton
import triton.language as tl

from leanadam.backends.triton import noise, tiles
from leanadam.backends.triton.floats import INFINITY, ONE, divide, from_bits, reciprocal, to_bits
from leanadam.backends.triton.formats import outliers
from leanadam.backends.triton.parts import Part
from leanadam.backends.triton.tiles import Tile
from leanadam.formats import blocks, codecs

_OCTAVE = tl.constexpr(1 << 23)
_LEAST_PEAK, _GREATEST_PEAK = tl.constexpr(blocks.LEAST_PEAK), tl.constexpr(blocks.GREATEST_PEAK)
_LEAST_SCALE, _GREATEST_RATIO = tl.constexpr(blocks.LEAST_SCALE), tl.constexpr(blocks.GREATEST_RATIO)
_HEADROOM = tl.constexpr(codecs.HEADROOM)
_GAP_BITS, _GAP_MASK = tl.constexpr(blocks.GAP_BITS), tl.constexpr((1 << blocks.GAP_BITS) - 1)


def pair(signed: Part, ratios: Part, codes: Part) -> Part:
    """The codec of Adam's two moments, from a grid for each and the way that their codes are stored."""
    return Part(decode=_decode_pair, encode=_encode_pair, signed=signed, ratios=ratios, codes=codes)


def positive(ratios: Part, dtype: tl.dtype) -> Part:
    return Part(decode=_decode_positive, encode=_encode_positive, ratios=ratios, dtype=dtype)


def apart(dtype: tl.dtype) -> Part:
    """Each moment's codes have a tensor of their own."""
    return Part(load=_load_apart, store=_store_apart, dtype=dtype)


@triton.jit
def _decode_pair(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple) -> tl.tuple:
    first, second = SELF.codes.load(SELF.codes, tile, tensors)
    peak, packed = tiles.load_scales(tile, tensors[len(tensors) - 1])
    exp_avg_sq, root = _decode_squares(SELF.ratios, second, peak, packed)
    scale = from_bits(((packed >> _GAP_BITS) & 0xFFF) << (_GAP_BITS - 1))
    exp_avg = (
        SELF.signed.decode(SELF.signed, first, scale, noise.draw(tile, noise.LAST_SIGNED, SELF.signed.noise_bits))
        * root
    )
    return tl.where(second == 0, 0.0, exp_avg), exp_avg_sq


@triton.jit
def _encode_pair(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple, moments: tl.tuple) -> None:
    exp_avg_sq, exp_avg, extremes = _limit_outliers(
        SELF.ratios, tile, tensors[len(tensors) - 1], moments[1], moments[0]
    )
    second, root, peak, gap = _encode_squares(SELF.ratios, tile, exp_avg_sq, extremes)

    ratios = divide(exp_avg, root)
    ratios = tl.where(tl.abs(ratios) < _GREATEST_RATIO, ratios, 0.0)
    scale = tiles.greatest_magnitude(ratios) * (_HEADROOM / SELF.signed.limit)
    rounded = tl.where(scale < _LEAST_SCALE, 0, (to_bits(scale) >> (_GAP_BITS - 1)) + 1)
    inverse = tl.where(rounded == 0, 0.0, reciprocal(from_bits(rounded << (_GAP_BITS - 1))))
    first = SELF.signed.encode(SELF.signed, ratios, inverse, noise.draw(tile, noise.SIGNED, SELF.signed.noise_bits))

    SELF.codes.store(SELF.codes, tile, tensors, first, second)
    tiles.store_scales(tile, tensors[len(tensors) - 1], peak, gap | (rounded << _GAP_BITS))


@triton.jit
def _decode_positive(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple) -> tl.tuple:
    peak, packed = tiles.load_scales(tile, tensors[1])
    return (_decode_squares(SELF.ratios, tiles.load(tile, tensors[0], SELF.dtype).to(tl.int32), peak, packed)[0],)


@triton.jit
def _encode_positive(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple, moments: tl.tuple) -> None:
    squares, _, extremes = _limit_outliers(SELF.ratios, tile, tensors[1], moments[0], moments[0])
    codes, _, peak, gap = _encode_squares(SELF.ratios, tile, squares, extremes)
    tiles.store(tile, tensors[0], SELF.dtype, codes)
    tiles.store_scales(tile, tensors[1], peak, gap)


@triton.jit
def _load_apart(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple) -> tl.tuple:
    first, second = tiles.load(tile, tensors[0], SELF.dtype), tiles.load(tile, tensors[1], SELF.dtype)
    return first.to(tl.int32), second.to(tl.int32)


@triton.jit
def _store_apart(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, first: tl.tensor, second: tl.tensor) -> None:
    tiles.store(tile, tensors[0], SELF.dtype, first)
    tiles.store(tile, tensors[1], SELF.dtype, second)


@triton.jit
def rough_root(ratios: tl.tensor) -> tl.tensor:
    return from_bits((ratios >> 1) + (ONE >> 1))


@triton.jit
def _decode_squares(GRID: tl.constexpr, codes: tl.tensor, peak: tl.tensor, packed: tl.tensor) -> tl.tuple:
    """The values, and the roots of their ratios to the peak."""
    ratios = GRID.decode(GRID, codes, packed & _GAP_MASK)
    return tl.where(codes == 0, 0.0, from_bits(ratios) * from_bits(peak)), rough_root(ratios)


@triton.jit
def _limit_outliers(
    GRID: tl.constexpr, tile: Tile, scales: tl.tensor, squares: tl.tensor, means: tl.tensor
) -> tl.tuple:
    """The squares and the means, and the bits of each block's least and greatest square that `_is_used`."""
    # Less one, and unsigned, a zero wraps around and comes after the non-finite values. Plus an octave, those wrap
    # around and come before zero. So neither reduction needs a mask.
    bits = to_bits(squares)
    least = tl.minimum(tiles.least((bits - 1).to(tl.uint32)), INFINITY - 1).to(tl.int32) + 1
    greatest = tl.maximum(tiles.greatest(bits + _OCTAVE), _OCTAVE) - _OCTAVE
    overflows = greatest - least > GRID.octaves * _OCTAVE
    if tiles.anywhere(tile, overflows):
        used = tl.where(_is_used(squares), bits, 0)
        cap = outliers.cap(used, greatest, tiles.load_scales(tile, scales)[0])
        cap = tl.where(overflows, cap, INFINITY)
        excess = tl.maximum(used - cap, 0)
        squares, means = from_bits(bits - excess), means * from_bits(ONE + (-excess >> 1))
        greatest = tl.minimum(greatest, cap)
    return squares, means, (least, greatest)


@triton.jit
def _is_used(squares: tl.tensor) -> tl.tensor:
    """Whether a value is neither zero nor non-finite."""
    return (to_bits(squares) - 1).to(tl.uint32) < INFINITY - 1


@triton.jit
def _encode_squares(GRID: tl.constexpr, tile: Tile, squares: tl.tensor, extremes: tl.tuple) -> tl.tuple:
    """The codes, the roots of the ratios, and each block's two scales."""
    peak = tl.minimum(tl.maximum(from_bits(extremes[1]), _LEAST_PEAK), _GREATEST_PEAK)
    inverse = reciprocal(peak)
    gap, floor = GRID.grid(tl.minimum(to_bits(from_bits(extremes[0]) * inverse), ONE))
    # What is unused gets a ratio far under the grid, so its code is negative. Its root is 0, so it divides nothing.
    ratios = tl.where(_is_used(squares), tl.maximum(to_bits(tl.clamp(squares * inverse, 0.0, 1.0)), floor), -ONE)
    codes = GRID.encode(GRID, ratios, gap, floor, noise.draw(tile, noise.POSITIVE, GRID.noise_bits))
    return tl.maximum(codes, 0), rough_root(ratios), to_bits(peak), gap
