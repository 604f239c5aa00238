"""The step's kernel: each program takes a few tiles of one tensor through decode, update and encode, in registers."""

import triton
import triton.language as tl

from leanadam.backends.triton import formats, noise, tiles, weights
from leanadam.backends.triton.floats import divide
from leanadam.backends.triton.launch import find_row

MOST_STATE_TENSORS = tl.constexpr(9)
_LEAST_RMS = tl.constexpr(1e-3)


@triton.jit
def step(
    table: tl.tensor,
    FORMAT: tl.constexpr,
    AMSGRAD: tl.constexpr,
    MODE: tl.constexpr,
    DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    TILES: tl.constexpr,
    BLOCKS: tl.constexpr,
    VECTORS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program has `TILES` tiles of `BLOCKS` blocks, each of at most `VECTORS` vectors of `VECTOR` elements.

    `work.describe` writes the row. Its lengths and indices count vectors.
    """
    row, program = find_row(table, 27)
    block_count, blocks_in_row = tl.load(row).to(tl.int32), tl.load(row + 1).to(tl.uint32)
    block_length, row_length = tl.load(row + 2).to(tl.int32), tl.load(row + 3)
    first_index, row_gap = tl.load(row + 4), tl.load(row + 5)
    old_key, weight_key, first_key, second_key = noise.keys_of_step(
        tl.load(row + 6), tl.load(row + 7), tl.load(row + 8)
    )
    parameter, gradient = (tl.load(row + 10), tl.load(row + 11)), (tl.load(row + 12),)
    state = _three(row + 13) + _three(row + 16) + _three(row + 19)
    scalars = (row + 22).to(tl.pointer_type(tl.float32))
    coefficients = _three(scalars) + _three(scalars + 3) + (tl.load(scalars + 6), tl.load(scalars + 7))
    step_size, moves_weights, rms = tl.load(scalars + 8), tl.load(scalars + 9), tl.load(row + 9)
    if rms != 0:
        step_size *= tl.maximum(tl.load(rms.to(tl.pointer_type(tl.float32))), _LEAST_RMS)

    vectors, within = tl.arange(0, VECTORS)[None, :, None], tl.arange(0, VECTOR)[None, None, :]
    block = program * (TILES * BLOCKS)
    stop = tl.minimum(block + TILES * BLOCKS, block_count)
    while block < stop:
        blocks = block + tl.arange(0, BLOCKS)[:, None, None]
        rows = (blocks.to(tl.uint32) // blocks_in_row).to(tl.int64)
        columns = (blocks - rows * blocks_in_row.to(tl.int64)) * block_length
        exists = blocks < stop
        inside = vectors < tl.where(exists, tl.minimum(row_length - columns, block_length).to(tl.int32), 0)
        starts = rows * row_length + columns + vectors
        offsets, indices = starts * VECTOR + within, ((starts + first_index + rows * row_gap) * VECTOR).to(tl.uint64)
        place = (offsets, inside, blocks.to(tl.int64), exists)

        values = weights.load((parameter,) + place, MODE, DTYPE)
        grad = tiles.load_floats((gradient,) + place, 0, GRAD_DTYPE)
        moments = formats.decode((state,) + place, noise.draw(old_key, indices, within), FORMAT, AMSGRAD)
        values, moments = _update(values, grad, moments, coefficients, step_size, AMSGRAD)
        if moves_weights != 0:
            weights.store((parameter,) + place, values, noise.draw(weight_key, indices, within), MODE, DTYPE)
        drawn = (noise.draw(first_key, indices, within), noise.draw(second_key, indices, within))
        formats.encode((state,) + place, moments, drawn, FORMAT, AMSGRAD)
        block += BLOCKS


@triton.jit
def _three(fields: tl.tensor) -> tl.tuple:
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)


@triton.jit
def _update(
    values: tl.tensor,
    grad: tl.tensor,
    moments: tl.tuple,
    coefficients: tl.tuple,
    step_size: tl.tensor,
    AMSGRAD: tl.constexpr,
) -> tl.tuple:
    """Mirrors `rules.update`. On a GPU the root is the fast one, as the division is."""
    grad_scale, l2, beta1, first_gain, beta2, second_gain, eps, decay = coefficients
    if l2 != 0:
        grad = grad * grad_scale + values * l2
    exp_avg = moments[0] * beta1 + grad * first_gain
    scaled = grad * second_gain
    exp_avg_sq = moments[1] * beta2 + scaled * scaled
    largest = tl.where(moments[2] >= exp_avg_sq, moments[2], exp_avg_sq) if AMSGRAD else exp_avg_sq
    return values * decay - divide(exp_avg, tl.sqrt(largest) + eps) * step_size, (exp_avg, exp_avg_sq, largest)
