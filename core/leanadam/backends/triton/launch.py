"""From works to the step's kernels and their tables, which stay on the device from one step to the next."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanadam.backends.base import Factors, Scalars, Work, overlap
from leanadam.backends.triton.families import Family, Shape, kernel_of, shape_of
from leanadam.backends.triton.kernels import WIDEST_ACCESS, Kernel, Table, gpu_of, integers, upload
from leanadam.formats.factors import COLUMNS
from leanadam.rules import Rule
from leanadam.tensors.layout import ceil_div

_WARPS_IN_FLIGHT = 32  # on a multiprocessor
_WAVES = 2  # of programs, that a launch is cut into if it has the tiles for them


class DeviceScalars(NamedTuple):
    """`Scalars` as the kernel reads them."""

    values: Tensor
    counts: Tensor
    skipped: Tensor
    roots: Tensor
    """Any fp32 tensor, if the state has no factors."""

    @classmethod
    def of(cls, scalars: Scalars, device: torch.device) -> DeviceScalars:
        """Sends them once, however many launches the step has."""
        if not isinstance(sent := scalars.copies.get(device), cls):
            skipped = torch.zeros(1, dtype=torch.int32, device=device) if scalars.skipped is None else scalars.skipped
            values = upload(scalars.values.float(), device)
            sent = scalars.copies[device] = cls(values, upload(scalars.counts, device), skipped, values)
        return sent._replace(roots=scalars.roots.values) if scalars.roots else sent


class StepLaunch:
    """Runs one kernel for each family. All that can fail, compiling and allocating, comes before the first."""

    def __init__(self, rule: Rule, device: torch.device) -> None:
        self._rule, self._device = rule, device
        self._weights: list[int] = []
        self._grads: list[int] = []
        self._kernels: list[tuple[Kernel, Table]] = []
        self._grads_on_device: Tensor

    def __call__(self, works: Sequence[Work], scalars: Scalars) -> None:
        self.point_at(works, scalars.roots)
        self.run(DeviceScalars.of(scalars, self._device))

    def point_at(self, works: Sequence[Work], roots: Factors | None = None) -> None:
        """Sends what has changed since the last step: often nothing, and seldom more than the gradients' addresses."""
        weights, grads = [work.weights.data_ptr() for work in works], [work.grad.data_ptr() for work in works]
        if self._rule.stage == "commit":
            grads = [each.data_ptr() for work in works for each in (work.grad, work.direction) if each is not None]
        if weights == self._weights and grads == self._grads:
            return
        kernels = self._kernels
        if weights != self._weights or _misalignments(grads) != _misalignments(self._grads):
            turns = [[number] for number in range(len(works))] if overlap(works) else [list(range(len(works)))]
            kernels = [each for turn in turns for each in self._tables(works, turn, roots)]
        self._grads_on_device = upload(integers(grads), self._device)
        self._weights, self._grads, self._kernels = weights, grads, kernels

    def run(self, scalars: DeviceScalars) -> None:
        for kernel, table in self._kernels:
            kernel.run(table.programs, table.words, self._grads_on_device, *scalars)

    def _tables(
        self, works: Sequence[Work], numbers: Sequence[int], roots: Factors | None
    ) -> list[tuple[Kernel, Table]]:
        gpu = gpu_of(self._device)
        spans: dict[tuple[Family, bool], list[_Span]] = defaultdict(list)
        for number in numbers:
            work = works[number]
            family = Family(self._rule, work.state.coding, work.weights.dtype, work.grad.dtype)
            for span in _spans(number, work, shape_of(family, True, gpu.warp_size)):
                spans[family, span.aligned].append(span)
        tables = []
        for (family, aligned), own in spans.items():
            rehearse(family, self._device)
            shape = shape_of(family, aligned, gpu.warp_size)
            # A warp takes its tiles one after another, so a small launch gets short programs.
            programs = _WAVES * _WARPS_IN_FLIGHT * gpu.multiprocessors // shape.warps
            tiles = ceil_div(sum(len(span.blocks) for span in own), programs * shape.in_tile)
            in_program = min(tiles * shape.in_tile, shape.in_program)
            table = Table.of([_row(span, shape.block_size, in_program, roots) for span in own], self._device)
            tables.append((kernel_of(family, aligned, gpu.warp_size), table))
        return tables


@functools.cache
def rehearse(family: Family, device: torch.device) -> None:
    """Compiles and launches both of the family's kernels, for a step that is skipped."""
    words, skipped = torch.ones(2, dtype=torch.int64, device=device), torch.ones(1, dtype=torch.int32, device=device)
    for aligned in (True, False):
        kernel_of(family, aligned, gpu_of(device).warp_size).run(
            1, words, words, words.float(), words, skipped, words.float()
        )


def _misalignments(addresses: Sequence[int]) -> list[int]:
    return [address % WIDEST_ACCESS for address in addresses]


class _Span(NamedTuple):
    """Blocks of one work that go to one kernel."""

    number: int
    work: Work
    addresses: list[int]
    """Of the tensors that the work's coding declares."""
    blocks: range
    aligned: bool


def _spans(number: int, work: Work, shape: Shape) -> list[_Span]:
    """`shape` is the aligned kernel's."""
    state, layout, vector = work.state, work.state.layout, shape.vector
    if not layout.size:
        return []
    addresses = [tensor.data_ptr() for tensor in state.coding.tensors_of(state.tensors)]
    places = [
        state.first | state.row_gap,
        *(
            tensor.data_ptr() // tensor.itemsize
            for tensor in (work.weights, work.grad, work.direction)
            if tensor is not None
        ),
        *(
            address * spec.elements_in_entry // (spec.width * spec.dtype.itemsize)
            for address, spec in zip(addresses, state.coding.specs, strict=True)
            if not (spec.per_block or spec.is_shared)
        ),
    ]
    if state.coding.is_factored:
        places += state.place.whole.columns, state.tensors[COLUMNS.name].data_ptr() % WIDEST_ACCESS and 1
    count = layout.rows * ceil_div(layout.columns, shape.block_size)
    if any(place % vector for place in places):
        aligned = 0
    elif layout.columns % vector:  # a few odd elements must not keep a flattened model from being aligned
        aligned = count - 1 if layout.rows == 1 else 0
    else:
        aligned = count
    parts = (range(aligned), True), (range(aligned, count), False)
    return [_Span(number, work, addresses, blocks, is_aligned) for blocks, is_aligned in parts if blocks]


def _row(span: _Span, block_size: int, in_program: int, roots: Factors | None) -> tuple[int, list[int]]:
    """The number of programs, and the fields in the order that `step` reads them."""
    work, state, blocks = span.work, span.work.state, span.blocks
    in_row, tensors = ceil_div(state.layout.columns, block_size), len(state.coding.moment_specs)
    in_stretch = in_row if state.row_gap and state.layout.rows > 1 else len(blocks)
    programs_in_stretch = ceil_div(in_stretch, in_program)
    whole, *corner = state.place
    return len(blocks) // in_stretch * programs_in_stretch, [
        *(span.number, work.row, state.seed, state.stream, state.first, state.row_gap),
        *(state.layout.columns, block_size, in_row, blocks.start, in_stretch, in_program, programs_in_stretch),
        *(work.weights.data_ptr(), *(span.addresses[tensors:] or [0])),
        *span.addresses[:tensors],
        *(
            (*roots.starts[work.row].tolist(), roots.values.shape[1], whole.height, whole.columns, *corner)
            if roots
            else ()
        ),
    ]
