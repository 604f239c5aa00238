"""Reading and writing one tile, whose values have the shape (blocks, vectors in a block, elements in a vector).

A vector is what a thread moves in one access: 16 bytes of the widest tensor if all are aligned, and else one element.
Accesses have one row for each vector, whatever its block. That leaves the compiler only one way to deal out a tile to
the threads, and so no reason to move values between them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

IN_THREAD = tl.constexpr(8)
"""Elements of a tile."""


class Tile(NamedTuple):
    start: tl.tensor
    """The program's first element. Counting from there keeps a tile's arithmetic in 32 bits."""
    vectors: tl.tensor
    """A column with a row for each vector: the place of its thread's first vector."""
    further: tl.tensor
    """How far it is from there. Kept apart, this becomes a constant in the instruction and takes no register."""
    inside: tl.tensor
    """Which of the vectors are real: a row's last block may be short."""
    elements: tl.tensor
    """The places in a vector, as a row."""
    first_block: tl.tensor
    blocks: tl.tensor
    """Counted from the first."""
    exists: tl.tensor
    """Which of the blocks are real."""
    hashes: tl.tuple
    indices: tl.tensor
    """Where each vector starts among the runs of random bits that `hashes` are of, in elements."""
    factors: tl.tuple
    """For factored state: see `formats/factors.py`."""


@triton.jit
def deal_out(bounds: tl.tensor, block: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """A tile's `vectors`, `further` and `inside`, given where the program's blocks start and the tile's first block.

    All of a thread's vectors lie in one block, so that it works out only that block's scales.
    """
    SHARERS: tl.constexpr = SHAPE.vectors * SHAPE.vector // IN_THREAD
    threads, rows = tl.arange(0, SHAPE.blocks * SHARERS), tl.arange(0, SHAPE.blocks * SHAPE.vectors)[:, None]
    firsts = look_up(bounds, block + threads // SHARERS) + threads % SHARERS
    room = look_up(bounds, block + threads // SHARERS + 1) - firsts
    further = rows // threads.numel * SHARERS
    return _for_each_vector(firsts, SHAPE), further, further < _for_each_vector(room, SHAPE)


@triton.jit
def from_blocks(lanes: tl.tensor, block: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """From a lane for each of the program's blocks to a row for each vector of the tile that starts with `block`."""
    SHARERS: tl.constexpr = SHAPE.vectors * SHAPE.vector // IN_THREAD
    return _for_each_vector(look_up(lanes, block + tl.arange(0, SHAPE.blocks * SHARERS) // SHARERS), SHAPE)


@triton.jit
def _for_each_vector(of_threads: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    values = tl.broadcast_to(of_threads[None, :], (IN_THREAD // SHAPE.vector, of_threads.numel))
    return tl.reshape(values, (values.numel, 1))


@triton.jit
def by_block(tile: Tile, values: tl.tensor) -> tl.tensor:
    """From a row for each vector to the tile's shape."""
    return _regroup(values, IN_THREAD // tile.elements.numel, tile.blocks.numel, tile.blocks.numel)


@triton.jit
def by_vector(tile: Tile, values: tl.tensor) -> tl.tensor:
    """Undoes `by_block`."""
    rows = _regroup(values, tile.blocks.numel, IN_THREAD // tile.elements.numel, 1)
    return tl.reshape(rows, (tile.inside.numel, tile.elements.numel))


@triton.jit
def _regroup(values: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    """Swaps two leading dimensions of the given sizes, and deals the rows out into `GROUPS`."""
    WIDTH: tl.constexpr = values.shape[len(values.shape) - 1]
    swapped = tl.permute(tl.reshape(values, (FIRST, SECOND, values.numel // (FIRST * SECOND))), (1, 0, 2))
    return tl.reshape(swapped, (GROUPS, values.numel // (GROUPS * WIDTH), WIDTH))


@triton.jit
def load(tile: Tile, address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Zeros fill a short block, and take no part in its scales."""
    return by_block(tile, tl.load(pointers_to(tile, address, DTYPE, 1), mask=tile.inside, other=0))


@triton.jit
def store(tile: Tile, address: tl.tensor, DTYPE: tl.constexpr, values: tl.tensor) -> None:
    tl.store(pointers_to(tile, address, DTYPE, 1), by_vector(tile, values.to(DTYPE)), mask=tile.inside)


@triton.jit
def load_floats(tile: Tile, address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """As fp32. bf16 goes by its bits, which takes no bf16 hardware and keeps a NaN's payload."""
    if DTYPE == tl.bfloat16 and tile.elements.numel > 1:  # in pairs, each half takes one instruction and not two
        pairs = tl.load(pointers_to(tile, address, tl.int32, 2), mask=tile.inside, other=0)
        values = by_block(tile, tl.interleave(pairs << 16, pairs & -(1 << 16))).to(tl.float32, bitcast=True)
    elif DTYPE == tl.bfloat16:
        values = (load(tile, address, tl.int16).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = load(tile, address, DTYPE).to(tl.float32)
    return values


@triton.jit
def pointers_to(tile: Tile, address: tl.tensor, DTYPE: tl.constexpr, ELEMENTS: tl.constexpr) -> tl.tensor:
    """To values of `DTYPE` that each hold `ELEMENTS` of the tensor's."""
    COUNT: tl.constexpr = tile.elements.numel // ELEMENTS
    first = address.to(tl.pointer_type(DTYPE)) + tile.start // ELEMENTS
    first = tl.multiple_of(first, COUNT * DTYPE.primitive_bitwidth // 8)
    return first + tile.vectors * COUNT + (tile.further * COUNT + tl.arange(0, COUNT)[None, :])


@triton.jit
def load_scales(tile: Tile, address: tl.tensor) -> tl.tuple:
    """Each block's two words."""
    words = address.to(tl.pointer_type(tl.int32)) + 2 * tile.first_block + 2 * tile.blocks
    return tl.load(words, mask=tile.exists, other=0), tl.load(words + 1, mask=tile.exists, other=0)


@triton.jit
def store_scales(tile: Tile, address: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    words = address.to(tl.pointer_type(tl.int32)) + 2 * tile.first_block + 2 * tile.blocks
    tl.store(words, first, mask=tile.exists)
    tl.store(words + 1, second, mask=tile.exists)


@triton.jit
def greatest(values: tl.tensor) -> tl.tensor:
    """Of each block."""
    return tl.max(tl.max(values, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def greatest_magnitude(values: tl.tensor) -> tl.tensor:
    """Of values that are not NaN. Within a thread `abs` is free for floats, and across threads integers are faster."""
    in_vector = tl.max(tl.abs(values), 2, keep_dims=True).to(tl.int32, bitcast=True)
    return tl.max(in_vector, 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def least(values: tl.tensor) -> tl.tensor:
    return tl.min(tl.min(values, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def total(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def anywhere(tile: Tile, holds: tl.tensor) -> tl.tensor:
    """Whether it holds for any block. Reducing over whole warps shows the assembler that all threads branch alike."""
    if tile.blocks.numel > 1:
        holds = tl.broadcast_to(holds, by_block(tile, tile.inside).shape)
    return tl.max(tl.ravel(holds.to(tl.int32))) != 0


@triton.jit
def look_up(lanes: tl.tensor, places: tl.tensor) -> tl.tensor:
    """`lanes[places]`, where `lanes` has a value for each thread of a warp. Each look-up is then one shuffle."""
    rows = tl.reshape(places, (places.numel // lanes.numel, lanes.numel))
    return tl.reshape(tl.gather(tl.broadcast_to(lanes[None, :], rows.shape), rows, 1), places.shape)
