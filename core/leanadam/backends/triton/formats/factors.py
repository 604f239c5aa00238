"""Mirrors `leanadam/formats/factors.py`. A block lies within a row, so a program finds its blocks' factors at once."""

import triton
import triton.language as tl

from leanadam.backends.triton import tiles
from leanadam.backends.triton.tiles import Tile
from leanadam.formats import factors

FIELDS = tl.constexpr(8)
"""That a row of the step's table has for factors, after the addresses of the state."""

_LEAST_TOTAL = tl.constexpr(factors.LEAST_TOTAL)


@triton.jit
def of_blocks(
    roots: tl.tensor,
    fields: tl.tuple,
    blocking: tl.tuple,
    first_block: tl.tensor,
    count: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """The addresses of the new columns' roots and inverses. Then, with a lane for each of the program's blocks: its
    row's root over the total's, its first column's place in vectors, and the rows above it that end in half a byte.
    """
    rows_place, columns_place, totals_place, plane, height, width, first_row, first_column = fields
    columns, block_size, in_row = blocking[0], blocking[1], blocking[2].to(tl.uint32)
    blocks = (first_block + tl.minimum(tl.arange(0, SHAPE.lanes), count - 1)).to(tl.uint32)
    rows = blocks // in_row
    matrices = (first_row + rows).to(tl.uint32) // height.to(tl.uint32)
    total = tl.maximum(tl.load(roots + totals_place + matrices), _LEAST_TOTAL)
    shares = tl.div_rn(tl.load(roots + rows_place + first_row + rows), total)
    places = (matrices * width + first_column + (blocks - rows * in_row) * block_size) // SHAPE.vector
    addresses = (roots + columns_place).to(tl.int64), (roots + plane + columns_place).to(tl.int64)
    return addresses, shares, places.to(tl.int32), (rows * (columns & 1)).to(tl.int32)


@triton.jit
def of_vectors(lanes: tl.tuple, bounds: tl.tensor, block: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """A tile's `factors`: the same with a row for each vector, and with places that count from `Tile.vectors`."""
    return (
        lanes[0],
        tiles.from_blocks(lanes[1], block, SHAPE),
        tiles.from_blocks(lanes[2] - bounds, block, SHAPE),
        tiles.from_blocks(lanes[3], block, SHAPE),
    )


@triton.jit
def inverses(tile: Tile) -> tl.tensor:
    """Of the rough roots of the new column factors."""
    return load_columns(tile, tile.factors[0][1])


@triton.jit
def root(tile: Tile) -> tl.tensor:
    """Of the new second moment."""
    return tiles.by_block(tile, tile.factors[1]) * load_columns(tile, tile.factors[0][0])


@triton.jit
def load_columns(tile: Tile, address: tl.tensor) -> tl.tensor:
    """Each element's factor. A thread can move only four at once, and must still get all of its vector's."""
    VECTOR: tl.constexpr = tile.elements.numel
    AT_ONCE: tl.constexpr = min(VECTOR, 4)
    first = tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 4 * AT_ONCE)
    pointers = (
        first + (tile.vectors + tile.factors[2]) * VECTOR + (tile.further * VECTOR + tl.arange(0, AT_ONCE)[None, :])
    )
    values = tl.load(pointers, mask=tile.inside, other=0)
    if VECTOR > AT_ONCE:
        both = tl.join(values, tl.load(pointers + AT_ONCE, mask=tile.inside, other=0))
        values = tl.reshape(tl.permute(both, (0, 2, 1)), (tile.inside.numel, VECTOR))
    return tiles.by_block(tile, values)
