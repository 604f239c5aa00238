"""Each format's codecs, by its name and the kind of buffer. A codec is a `Part` with two device functions:

- `decode(SELF, tile, tensors, earlier)` returns a tuple of the buffer's moments, in fp32;
- `encode(SELF, tile, tensors, earlier, moments)` stores them.

`tensors` has the addresses of the tensors that the format declares for the buffer. `earlier` has the moments of the
rule's earlier buffers, for a format that stores one buffer relative to another.
"""

import triton
import triton.language as tl

from leanadam.backends.triton.formats import dense, integers, lossless, small_floats
from leanadam.backends.triton.parts import Part
from leanadam.backends.triton.tiles import Tile
from leanadam.formats.coding import Coding

CODECS = {
    "fp32": dense.FP32,
    "bf16": dense.BF16,
    "int8": integers.INT8,
    "int4": integers.INT4,
    "fp8": small_floats.FP8,
    "fp16": small_floats.FP16,
    "lossless": lossless.LOSSLESS,
    "lossless_bf16": lossless.LOSSLESS_BF16,
}


def part_for(coding: Coding) -> Part:
    """A chain with a link for each buffer. `tensors` counts those of the link and of all that follow it."""
    chain = Part(tensors=0)
    for buffer in reversed(coding.buffers):
        own, codec = len(coding.format.specs((buffer,))), CODECS[coding.format.name][type(buffer)]
        chain = Part(codec=codec, own=own, moments=len(buffer.names), rest=chain, tensors=own + chain.tensors.value)
    return chain


@triton.jit
def decode(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple) -> tl.tuple:
    """All the moments, in the order of their names."""
    moments = earlier + SELF.codec.decode(SELF.codec, tile, tensors[0 : SELF.own], earlier)
    return decode(SELF.rest, tile, tensors[SELF.own :], moments) if SELF.rest.tensors > 0 else moments


@triton.jit
def encode(SELF: tl.constexpr, tile: Tile, tensors: tl.tuple, earlier: tl.tuple, moments: tl.tuple) -> None:
    own = moments[0 : SELF.moments]
    SELF.codec.encode(SELF.codec, tile, tensors[0 : SELF.own], earlier, own)
    if SELF.rest.tensors > 0:
        encode(SELF.rest, tile, tensors[SELF.own :], earlier + own, moments[SELF.moments :])
