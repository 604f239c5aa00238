"""Reading and writing one tile, whose values have the shape (blocks, vectors in a block, elements in a vector).

A tile is the tuple `(addresses, offsets, inside, blocks, exists)`: the addresses of the tensors that it is cut from,
its elements' offsets with the mask of those that are real, and its blocks' numbers with the same.
"""

import triton
import triton.language as tl


@triton.jit
def pointer(address: tl.tensor, DTYPE: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """Vectors of more than one element are only used on tensors that are aligned to 16 bytes."""
    start = address.to(tl.pointer_type(DTYPE))
    if VECTOR > 1:
        start = tl.multiple_of(start, 16)
    return start


@triton.jit
def load(tile: tl.tuple, NUMBER: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Zeros fill a short block, and take no part in its scales."""
    addresses, offsets, inside, _, _ = tile
    return tl.load(pointer(addresses[NUMBER], DTYPE, offsets.shape[-1]) + offsets, mask=inside, other=0)


@triton.jit
def store(tile: tl.tuple, NUMBER: tl.constexpr, DTYPE: tl.constexpr, values: tl.tensor) -> None:
    addresses, offsets, inside, _, _ = tile
    tl.store(pointer(addresses[NUMBER], DTYPE, offsets.shape[-1]) + offsets, values.to(DTYPE), mask=inside)


@triton.jit
def load_floats(tile: tl.tuple, NUMBER: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """As fp32. bf16 goes by its bits, which takes no bf16 hardware and keeps a NaN's payload."""
    if DTYPE == tl.bfloat16:
        values = (load(tile, NUMBER, tl.int16).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = load(tile, NUMBER, DTYPE).to(tl.float32)
    return values


@triton.jit
def load_scales(tile: tl.tuple, NUMBER: tl.constexpr) -> tl.tuple:
    addresses, _, _, blocks, exists = tile
    words = pointer(addresses[NUMBER], tl.int32, 1) + 2 * blocks
    return tl.load(words, mask=exists, other=0), tl.load(words + 1, mask=exists, other=0)


@triton.jit
def store_scales(tile: tl.tuple, NUMBER: tl.constexpr, first: tl.tensor, second: tl.tensor) -> None:
    addresses, _, _, blocks, exists = tile
    words = pointer(addresses[NUMBER], tl.int32, 1) + 2 * blocks
    tl.store(words, first, mask=exists)
    tl.store(words + 1, second, mask=exists)


@triton.jit
def greatest(values: tl.tensor) -> tl.tensor:
    """Of each block."""
    return tl.max(tl.max(values, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def least(values: tl.tensor) -> tl.tensor:
    return tl.min(tl.min(values, 2, keep_dims=True), 1, keep_dims=True)
