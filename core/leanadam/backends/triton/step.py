"""The step's kernel: each program takes a few tiles of one tensor through decode, update and encode, in registers."""

import triton
import triton.language as tl

from leanadam.backends.triton import formats, noise, tiles
from leanadam.backends.triton.formats import factors
from leanadam.backends.triton.kernels import find_row, load_tuple
from leanadam.backends.triton.tiles import Tile

FIELDS = tl.constexpr(15)
"""In a row of the table, before the addresses of the state."""


@triton.jit(do_not_specialize_on_alignment=["scalars", "counts", "skipped", "roots"])
def step(
    table: tl.tensor,
    gradients: tl.tensor,
    scalars: tl.tensor,
    counts: tl.tensor,
    skipped: tl.tensor,
    roots: tl.tensor,
    RULE: tl.constexpr,
    STATE: tl.constexpr,
    WEIGHTS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """`launch.py` writes the table. `gradients` has the addresses of the gradients, which change more often.

    For a rule that commits, each is followed by that of the transformed direction.
    """
    if tl.load(skipped) != 0:
        return
    row, program = find_row(table, FIELDS + STATE.tensors + STATE.is_factored * factors.FIELDS)
    work, scalars_row, seed, stream, first_index, row_gap = row[0:6]
    if RULE.stage == "commit":
        work *= 2
        transformed = tl.load(gradients + work + 1)
    parameter, gradient, state = row[13:15], tl.load(gradients + work), row[FIELDS:]
    first_block, block_count, start, rows_before, bounds = _blocks_of(program, row[6:13], SHAPE)

    index = first_index + start + rows_before * row_gap
    hashes = noise.hash_runs(seed, stream, tl.load(counts + scalars_row), index // noise.RUN, SHAPE.lanes)
    first_place = (index % noise.RUN).to(tl.int32)
    numbers = load_tuple(scalars + scalars_row * RULE.scalars, RULE.scalars)
    decay, step_size, moves_weights = numbers[0:3]

    if STATE.is_factored:
        of_blocks = factors.of_blocks(roots, state[STATE.tensors :], row[6:9], first_block, block_count, SHAPE)

    blocks, elements = tl.arange(0, SHAPE.blocks)[:, None, None], tl.arange(0, SHAPE.vector)[None, :]
    for block in range(0, block_count, SHAPE.blocks):
        exists = (blocks == 0) | (blocks < block_count - block)
        vectors, further, inside = tiles.deal_out(bounds, block, SHAPE)
        indices = (first_place + (vectors + further) * SHAPE.vector).to(tl.uint32)
        own = factors.of_vectors(of_blocks, bounds, block, SHAPE) if STATE.is_factored else ()
        tile = Tile(
            start, vectors, further, inside, elements, first_block + block, blocks, exists, hashes, indices, own
        )

        weights = WEIGHTS.mode.load(WEIGHTS.mode, tile, parameter, WEIGHTS.dtype)
        grad = tiles.load_floats(tile, gradient, WEIGHTS.grad_dtype)
        direction, moments = RULE.update(weights, grad, formats.decode(STATE, tile, state), numbers[3:])
        if RULE.stage == "commit":
            direction = tiles.load_floats(tile, transformed, tl.bfloat16) + direction * 0.0
        if moves_weights != 0:
            WEIGHTS.mode.store(WEIGHTS.mode, tile, parameter, WEIGHTS.dtype, weights * decay - direction * step_size)
        if RULE.stage != "propose":
            formats.encode(STATE, tile, state, moments)


@triton.jit
def _blocks_of(program: tl.tensor, fields: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The program's first block, how many it has, its first element and row, and where its blocks start, in vectors.

    A program stays within a stretch: blocks whose elements are consecutive in the random stream.
    """
    columns, block_size, in_row = fields[0], fields[1], fields[2].to(tl.uint32)
    origin, in_stretch, in_program = fields[3].to(tl.uint32), fields[4].to(tl.uint32), fields[5].to(tl.uint32)
    stretch = program.to(tl.uint32) // fields[6].to(tl.uint32)
    before = (program.to(tl.uint32) - stretch * fields[6].to(tl.uint32)) * in_program
    first, count = origin + stretch * in_stretch + before, tl.minimum(in_program, in_stretch - before)
    row = first // in_row
    in_first_row = first - row * in_row

    blocks = tl.minimum(tl.arange(0, SHAPE.lanes).to(tl.uint32), count)
    shortfall = (in_row.to(tl.int64) * block_size - columns).to(tl.uint32)
    bounds = (blocks * block_size.to(tl.uint32) - (in_first_row + blocks) // in_row * shortfall) // SHAPE.vector
    start = row.to(tl.int64) * columns + in_first_row.to(tl.int64) * block_size
    return first.to(tl.int64), count.to(tl.int32), start, row.to(tl.int64), bounds.to(tl.int32)
