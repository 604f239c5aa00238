"""Each format's codecs, by its name and the kind of buffer. A codec is a `Part` with two device functions:

- `decode(SELF, tile, tensors, earlier)` returns a tuple of the buffer's moments, in fp32;
- `encode(SELF, tile, tensors, earlier, moments)` stores them.

`tensors` has the addresses of the tensors that the format declares for the buffer. `earlier` has the moments of the
rule's earlier buffers, for a format that stores one buffer relative to another.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from leanadam.backends.triton.formats import dense, factored, integers, lossless, small_floats
from leanadam.backends.triton.parts import Part
from leanadam.backends.triton.tiles import Tile
from leanadam.formats.coding import Coding

CODECS: dict[str, Mapping[Any, Part]] = {
    "fp32": dense.FP32,
    "bf16": dense.BF16,
    "int8": integers.INT8,
    "int4": integers.INT4,
    "fp8": small_floats.FP8,
    "fp16": small_floats.FP16,
    "lossless": lossless.LOSSLESS,
    "lossless_bf16": lossless.LOSSLESS_BF16,
    "factored_fp32": factored.FP32,
    "factored_bf16": factored.BF16,
    "factored_int8": factored.INT8,
    "factored_int4": factored.INT4,
}


def part_for(coding: Coding) -> Part:
    """With each buffer's codec, and the ranges of its tensors and moments among all."""
    buffers, tensors, moments = [], 0, 0
    for buffer in coding.buffers:
        starts = {"first_tensor": tensors, "first_moment": moments}
        tensors, moments = tensors + len(coding.format.specs((buffer,))), moments + len(buffer.names)
        codec = CODECS[coding.format.name][type(buffer)]
        buffers.append(Part(codec=codec, stop_tensor=tensors, stop_moment=moments, **starts))
    return Part(buffers=tuple(buffers), count=len(buffers), tensors=tensors, is_factored=coding.is_factored)


@triton.jit
def decode(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple) -> tl.tuple:
    """All the moments, in the order of their names."""
    moments: tl.tuple = ()
    for number in tl.static_range(SELF.count):
        moments += _decode_buffer(tl.constexpr(SELF.buffers[number]), tile, tensors, moments)
    return moments


@triton.jit
def encode(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, moments: tl.tuple) -> None:
    for number in tl.static_range(SELF.count):
        _encode_buffer(tl.constexpr(SELF.buffers[number]), tile, tensors, moments)


@triton.jit
def _decode_buffer(BUFFER: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple) -> tl.tuple:
    return BUFFER.codec.decode(BUFFER.codec, tile, tensors[BUFFER.first_tensor : BUFFER.stop_tensor], earlier)


@triton.jit
def _encode_buffer(BUFFER: tl.constexpr, tile: Tile, tensors: tl.tuple, moments: tl.tuple) -> None:
    earlier, own = moments[0 : BUFFER.first_moment], moments[BUFFER.first_moment : BUFFER.stop_moment]
    BUFFER.codec.encode(BUFFER.codec, tile, tensors[BUFFER.first_tensor : BUFFER.stop_tensor], earlier, own)
