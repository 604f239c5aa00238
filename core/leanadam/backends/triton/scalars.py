"""Works out a step's `Scalars` on the device, from counts, rates and a norm that the host has not read."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from leanadam.backends.base import Scalars
from leanadam.backends.triton.kernels import Kernel, integers, load_tuple, upload
from leanadam.backends.triton.parts import Part
from leanadam.backends.triton.rules import RULES
from leanadam.rules import Rule
from leanadam.rules.base import STEP_SIZE
from leanadam.tensors.layout import ceil_div

_ROWS = tl.constexpr(64)  # for a program
_STEP_SIZE = tl.constexpr(STEP_SIZE)


@triton.jit
def derive(
    table: tl.tensor,
    numbers: tl.tensor,
    sums: tl.tensor,
    scalars: tl.tensor,
    counts: tl.tensor,
    skipped: tl.tensor,
    RULE: tl.constexpr,
) -> None:
    """In fp64, as the host does. It also counts the step, unless the step is skipped.

    The table has the number of rows and of groups, and then for each row the address of its count, its group, and the
    place of that group's hyperparameters among `numbers`. `sums` are of the weights, for a rule that goes by their RMS.
    """
    row_count, group_count = load_tuple(table, 2)
    limit, norm = load_tuple(numbers, 2)
    skips = 0
    for start in range(0, group_count + 1, _ROWS):
        places = start + tl.arange(0, _ROWS)
        norm_and_rates = tl.load(numbers + 1 + places, mask=places <= group_count, other=0)
        skips |= tl.max(tl.where(tl.abs(norm_and_rates) < float("inf"), 0, 1))
    tl.store(skipped, skips)

    rows = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    exists, fields = rows < row_count, table + 2 + 3 * tl.minimum(rows, row_count - 1)
    counters = tl.load(fields).to(tl.pointer_type(tl.int64))
    count = tl.load(counters, mask=exists, other=0)
    lr, others = tl.load(numbers + 2 + tl.load(fields + 1)), numbers + tl.load(fields + 2)
    clip = tl.minimum(limit / (norm + 1e-6), 1.0) + tl.zeros_like(lr)
    own = RULE.scalars(lr, others, count + 1, clip)
    for column in tl.static_range(len(own)):
        value = own[column]
        if column == _STEP_SIZE and RULE.least_rms is not None:
            squares, elements = tl.load(sums + 2 * rows, mask=exists), tl.load(sums + 2 * rows + 1, mask=exists)
            rms = tl.sqrt_rn(tl.div_rn(squares, tl.maximum(elements, 1.0))).to(tl.float64)
            value *= tl.maximum(rms, tl.full(rms.shape, RULE.least_rms, tl.float64))
        tl.store(scalars + rows * len(own) + column, value.to(tl.float32), mask=exists)
    tl.debug_barrier()  # threads may share a row, and all must have read its count
    tl.store(counts + rows, count, mask=exists)
    tl.store(counters, count + 1 - skips, mask=exists)


def is_derivable(rule: Rule) -> bool:
    return hasattr(RULES[rule.name], "scalars")


@functools.cache
def kernel_of(rule: Rule) -> Kernel:
    return Kernel(derive, {"RULE": Part(scalars=RULES[rule.name].scalars.value, least_rms=rule.least_rms)}, warps=1)


class Derivation:
    """For parameters that share a rule. Each has an int64 count on the device, and a group."""

    def __init__(self, rule: Rule, counts: Sequence[Tensor], groups: Sequence[int], places: Sequence[int]) -> None:
        """`places` says where each group's hyperparameters are among the numbers that a call is given."""
        self._kernel, self._counts, device = kernel_of(rule), counts, counts[0].device
        fields = (
            field
            for count, group in zip(counts, groups, strict=True)
            for field in (count.data_ptr(), group, places[group])
        )
        self._table = upload(integers([len(counts), len(places), *fields]), device)
        self._outputs = (
            torch.empty(len(counts), len(rule.ScalarRow._fields), dtype=torch.float32, device=device),
            torch.empty(len(counts), dtype=torch.int64, device=device),
            torch.empty(1, dtype=torch.int32, device=device),
        )

    def __call__(self, numbers: Tensor, sums: Tensor | None) -> Scalars:
        """Counts a step, and returns its scalars, which the next call overwrites.

        `numbers` are fp64: the limit on the gradient norm, the norm, each group's rate, and then the groups' other
        hyperparameters, in the order of their rules' keys. If the norm or a rate is not finite, the step is skipped.
        """
        sums = self._outputs[0] if sums is None else sums
        self._kernel.run(ceil_div(len(self._counts), _ROWS.value), self._table, numbers, sums, *self._outputs)
        return Scalars(*self._outputs)
