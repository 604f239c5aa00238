"""From `Work` to the step's kernel and a row of its table."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from operator import or_
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from leanadam.backends.base import Scalars, Work
from leanadam.backends.triton.launch import INTERPRETED, Kernel, Row, launch, row, warp_size
from leanadam.backends.triton.step import MOST_STATE_TENSORS, step
from leanadam.formats.coding import Coding
from leanadam.tensors.layout import ceil_div

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
ALIGNMENT = 16

PROGRAM = 2**15 if INTERPRETED else 2**13  # elements
_PLAIN_BLOCK = 256  # for a format with no blocks of its own


class Family(NamedTuple):
    """What decides a kernel."""

    plan: Coding
    dtype: torch.dtype
    grad_dtype: torch.dtype
    aligned: bool
    """Whether weights can be read 16 bytes at a time."""

    @property
    def block_size(self) -> int:
        return self.plan.block_size if self.plan.has_scales else _PLAIN_BLOCK

    @property
    def vector(self) -> int:
        return ALIGNMENT // self.dtype.itemsize if self.aligned else 1


@functools.cache
def kernel_of(family: Family, warp_size: int) -> Kernel:
    """On a GPU a tile is one warp's, so that reductions need no barrier. The interpreter's cost is by the tile."""
    padded = triton.next_power_of_2(family.block_size)
    in_thread = 8 if family.aligned else 2  # 16 takes no fewer instructions for each, and twice the registers
    tile = PROGRAM // 4 if INTERPRETED else max(in_thread * warp_size, padded)
    constants = {
        "FORMAT": family.plan.format_id,
        "AMSGRAD": len(family.plan.buffers) > 1,
        "MODE": family.plan.weights.id,
        "DTYPE": DTYPES[family.dtype],
        "GRAD_DTYPE": DTYPES[family.grad_dtype],
        "TILES": PROGRAM // tile,
        "BLOCKS": tile // padded,
        "VECTORS": padded // family.vector,
        "VECTOR": family.vector,
    }
    return Kernel(step, constants, min(tile // in_thread, 512), None if family.aligned else 128)


def rehearse(family: Family, device: torch.device) -> None:
    """Compiles and launches the family's kernel, on nothing."""
    launch(kernel_of(family, warp_size(device)), [row(1, [0] * 22, [0] * 10)], device)


def run(batch: Sequence[Work], scalars: Scalars) -> None:
    """One launch for each family. Pages must have been unpacked."""
    spans = sorted((work.weights.data_ptr(), work.weights.nbytes) for work in batch)
    if any(start + size > following for (start, size), (following, _) in pairwise(spans)):
        for work in batch:  # parameters that share memory take turns
            run([work], scalars)
        return
    rows: dict[tuple[Family, torch.device], list[Row]] = defaultdict(list)
    for work in batch:
        for part in _without_ragged_end(work):
            family, described = describe(part, scalars)
            rows[family, part.weights.device].append(described)
    for (family, device), each in rows.items():
        launch(kernel_of(family, warp_size(device)), each, device)


def describe(work: Work, scalars: Scalars) -> tuple[Family, Row]:
    """The row's fields are in the order that `step` reads them."""
    plan, layout, tensors, seed, stream, first, row_gap, *_ = work.state
    values, steps = scalars.rows[work.row]
    state, count = [tensor.data_ptr() for tensor in plan.tensors_of(tensors)], len(plan.moment_specs)
    extra_bits, weights, grad = state[count:] or [0], work.weights.data_ptr(), work.grad.data_ptr()
    columns, vector = layout.columns, ALIGNMENT // work.weights.itemsize
    elementwise = (
        address for address, spec in zip(state, plan.specs, strict=True) if spec.resizes or not spec.per_block
    )
    aligned = not (
        (columns | first | row_gap) % vector or functools.reduce(or_, elementwise, weights | grad) % ALIGNMENT
    )
    family = Family(plan, work.weights.dtype, work.grad.dtype, aligned)

    blocks_in_row = ceil_div(columns, family.block_size)
    blocks = layout.size // columns * blocks_in_row
    integers = (
        *(blocks, blocks_in_row),
        *(length // family.vector for length in (family.block_size, columns, first, row_gap)),
        *(seed, stream, steps, 0),
        *(weights, *extra_bits, grad),
        *(state[:count] + [0] * (MOST_STATE_TENSORS.value - count)),
    )
    return family, row(
        ceil_div(blocks, PROGRAM >> (family.block_size - 1).bit_length()), integers, (*values[3:], *values[:3])
    )


def _without_ragged_end(work: Work) -> list[Work]:
    """A few odd elements at its end must not keep a long vector, such as a flattened model, from being aligned."""
    layout = work.state.layout
    if layout.rows != 1 or layout.size % ALIGNMENT == 0 or layout.size < PROGRAM or work.state.coding.resized:
        return [work] if layout.size else []
    return [work.cut(tile) for tile in layout.tiles(layout.size - layout.size % ALIGNMENT)]
