"""Mirrors `leanadam/formats/factored.py`. Decoding gives the root of the new second moment."""

import triton
import triton.language as tl

from leanadam.backends.triton import noise, tiles
from leanadam.backends.triton.floats import from_bits, reciprocal, to_bits
from leanadam.backends.triton.formats import dense, factors, nibbles
from leanadam.backends.triton.formats.codecs import rough_root
from leanadam.backends.triton.parts import Part
from leanadam.backends.triton.tiles import Tile
from leanadam.formats import blocks, codecs, integers
from leanadam.formats.buffers import Factored, Signed

_UNIT, _HEADROOM, _LEAST_SCALE = map(tl.constexpr, (integers.UNIT, codecs.HEADROOM, blocks.LEAST_SCALE))


@triton.jit
def _decode_floats(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple) -> tl.tuple:
    momentum = SELF.momentum.decode(SELF.momentum, tile, tensors[0:1], earlier)
    return momentum[0], factors.root(tile)


@triton.jit
def _encode_floats(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple, moments: tl.tuple) -> None:
    SELF.momentum.encode(SELF.momentum, tile, tensors[0:1], earlier, moments[0:1])


@triton.jit
def _decode_integers(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple) -> tl.tuple:
    codes = nibbles.load(tile, tensors[0]) if SELF.bits == 4 else tiles.load(tile, tensors[0], tl.uint8).to(tl.int32)
    step = from_bits(tl.load(_steps(tile, tensors[1]), mask=tile.exists, other=0).to(tl.int32) << 16)
    fixed = ((codes - (SELF.limit + 1)) << 24) + (noise.draw(tile, noise.LAST_SIGNED, 24) - _UNIT // 2)
    ratios = tl.where(codes == 0, 0.0, fixed.to(tl.float32) * (step * (1 / _UNIT)))
    exp_avg = ratios * rough_root(to_bits(factors.load_columns(tile, tensors[3])))
    return exp_avg, factors.root(tile)


@triton.jit
def _encode_integers(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple, moments: tl.tuple) -> None:
    ratios = moments[0] * factors.inverses(tile)
    wanted = tiles.greatest_magnitude(ratios) * (_HEADROOM / SELF.limit)
    step = tl.where(wanted < _LEAST_SCALE, 0, (to_bits(wanted) + 0xFFFF) >> 16)
    inverse = tl.where(step == 0, 0.0, reciprocal(from_bits(step << 16)) * _UNIT)
    fixed = (ratios * inverse).to(tl.int32) + (_UNIT - 1 - noise.draw(tile, noise.SIGNED, 24))
    codes = tl.where(ratios == 0, 0, (fixed >> 24) + (SELF.limit + 1))
    if SELF.bits == 4:
        nibbles.store(tile, tensors[0], codes)
    else:
        tiles.store(tile, tensors[0], tl.uint8, codes)
    tl.store(_steps(tile, tensors[1]), step.to(tl.int16), mask=tile.exists)


@triton.jit
def _steps(tile: Tile, address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int16)) + tile.first_block + tile.blocks


FP32, BF16 = (
    {Factored: Part(decode=_decode_floats, encode=_encode_floats, momentum=each[Signed])}
    for each in (dense.FP32, dense.BF16)
)
INT8, INT4 = (
    {Factored: Part(decode=_decode_integers, encode=_encode_integers, bits=bits, limit=(1 << bits - 1) - 1)}
    for bits in (8, 4)
)
