"""Mirrors `leanadam/formats/dense.py`. Every kind of buffer has one plain tensor for each of its moments."""

import triton
import triton.language as tl

from leanadam.backends.triton import noise, tiles
from leanadam.backends.triton.floats import round_to_bf16, to_bits
from leanadam.backends.triton.parts import Part
from leanadam.backends.triton.tiles import Tile
from leanadam.formats.buffers import AdamPair, Buffer, Positive, Signed


@triton.jit
def _decode(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple) -> tl.tuple:
    moments: tl.tuple = ()
    for number in tl.static_range(len(tensors)):
        moments += (tiles.load_floats(tile, tensors[number], SELF.dtype),)
    return moments


@triton.jit
def _encode(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple, moments: tl.tuple) -> None:
    for number in tl.static_range(len(tensors)):
        if SELF.dtype == tl.bfloat16:  # only a buffer's first moment can be signed
            drawn = noise.draw(tile, SELF.first_use if number == 0 else noise.POSITIVE, 16)
            tiles.store(tile, tensors[number], tl.int16, rounded_to_bf16(moments[number], drawn))
        else:
            tiles.store(tile, tensors[number], SELF.dtype, moments[number])


@triton.jit
def rounded_to_bf16(values: tl.tensor, drawn: tl.tensor) -> tl.tensor:
    """The 16 bits."""
    bits = to_bits(values)
    return tl.where((bits & 0xFFFF) == 0, bits >> 16, round_to_bf16(values, drawn))


def _codecs(dtype: tl.dtype) -> dict[type[Buffer], Part]:
    uses = {AdamPair: noise.SIGNED, Positive: noise.POSITIVE, Signed: noise.SIGNED}
    return {kind: Part(decode=_decode, encode=_encode, dtype=dtype, first_use=use) for kind, use in uses.items()}


FP32, BF16 = _codecs(tl.float32), _codecs(tl.bfloat16)
