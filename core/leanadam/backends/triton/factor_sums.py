"""Mirrors `leanadam/formats/factor_sums.py`. A warp takes one column of a band's patches."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from leanadam.backends.base import Factors, Scalars, Work
from leanadam.backends.triton import tiles
from leanadam.backends.triton.floats import INFINITY, MAGNITUDE, from_bits, to_bits
from leanadam.backends.triton.formats import outliers
from leanadam.backends.triton.kernels import DTYPES, WIDEST_ACCESS, Kernel, Table, find_row, integers, upload
from leanadam.backends.triton.launch import DeviceScalars
from leanadam.formats import factor_sums
from leanadam.formats.factor_sums import BAND, MOST_PARTS, PATCH_COLUMNS, part_counts
from leanadam.formats.outliers import GREATEST_LEAP, MOST_OUTLIERS
from leanadam.rules.base import SQUARE_GAIN
from leanadam.tensors.layout import ceil_div

_ROWS, _COLUMNS, _BAND = map(tl.constexpr, (factor_sums.PATCH_ROWS, PATCH_COLUMNS, BAND))
_GREATEST_SQUARE, _GREATEST_LEAP, _MOST_OUTLIERS = map(
    tl.constexpr, (factor_sums.GREATEST_SQUARE, GREATEST_LEAP, MOST_OUTLIERS)
)


@triton.jit(do_not_specialize_on_alignment=["scalars"])
def sum_patches(
    table: tl.tensor,
    addresses: tl.tensor,
    scalars: tl.tensor,
    parts: tl.tensor,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Each matrix's `parts` are its rows' sums for each column of patches, and its columns' sums for each band."""
    fields, program = find_row(table, 6)
    number, gain_place, height, width, row_parts, column_parts = fields
    across, bands = tl.cdiv(width, _COLUMNS).to(tl.int32), tl.cdiv(height, _BAND).to(tl.int32)
    panel, band, matrix = program % across, program // across % bands, program // across // bands
    width = width.to(tl.int32) // VECTOR * VECTOR  # which shows the compiler that rows are aligned
    first = tl.load(addresses + number).to(tl.pointer_type(DTYPE)) + (matrix * height + band * _BAND) * width
    first = tl.multiple_of(first, VECTOR * DTYPE.primitive_bitwidth // 8)
    row_sums = parts + row_parts + (matrix * across + panel) * height + band * _BAND
    rows, columns = tl.arange(0, _ROWS)[None, :, None], panel * _COLUMNS + tl.arange(0, _COLUMNS)[None, None, :]

    gain, count = tl.load(scalars + gain_place), tl.minimum(height - band * _BAND, _BAND).to(tl.int32)
    column_sums = tl.zeros(columns.shape, tl.float32)
    for start in range(0, count, _ROWS):
        inside = rows < count - start
        pointers = first + (start + rows).to(tl.int64) * width + columns
        scaled = tl.load(pointers, mask=inside & (columns < width), other=0).to(tl.float32) * gain
        squares, own = _limit_outliers(scaled * scaled)
        column_sums += own
        tl.store(row_sums + start + rows, _along_rows(squares), mask=inside)
    tl.store(
        parts + column_parts + (matrix * bands + band).to(tl.int64) * width + columns, column_sums, columns < width
    )


@triton.jit
def _limit_outliers(squares: tl.tensor) -> tl.tuple:
    """A patch as it counts, and its columns' sums.

    If four of those come near the greatest, each holds a square that is near the greatest, and there is no outlier.
    """
    columns = _down_columns(squares)
    top = from_bits(tl.max(to_bits(columns) & MAGNITUDE))
    near = tl.sum((columns * (_GREATEST_LEAP / _ROWS) >= top).to(tl.int32))
    if (near <= _MOST_OUTLIERS) | (top > _GREATEST_SQUARE):
        bits = tl.where(to_bits(squares).to(tl.uint32) < INFINITY, to_bits(tl.minimum(squares, _GREATEST_SQUARE)), 0)
        cap = outliers.cap(bits, tiles.greatest(bits), tl.zeros((1, 1, 1), tl.int32))
        squares = tl.where(bits > cap, from_bits(cap) * (1 / _GREATEST_LEAP), from_bits(bits))
        columns = _down_columns(squares)
    return squares, columns


@triton.jit
def _down_columns(values: tl.tensor) -> tl.tensor:
    """In pairs: the order of a longer `tl.sum` is the compiler's."""
    for _ in tl.static_range(3):
        values = tl.sum(tl.reshape(values, (1, values.shape[1] // 2, 2, _COLUMNS)), 2)
    return values


@triton.jit
def _along_rows(values: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(8):
        values = tl.sum(tl.reshape(values, (1, values.shape[1], values.shape[2] // 2, 2)), 3)
    return values


@triton.jit
def add_parts(table: tl.tensor, parts: tl.tensor, sums: tl.tensor) -> None:
    """A row is where the parts start, how many each matrix has, their length, and where their sums go."""
    fields, program = find_row(table, 4)
    source, count, length, target = fields
    across = tl.cdiv(length, _COLUMNS).to(tl.int32)
    matrix, places = program // across, program % across * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros((_COLUMNS,), tl.float32)
    for part in range(count):
        total += tl.load(parts + source + (matrix * count + part) * length + places, mask=places < length, other=0)
    tl.store(sums + target + matrix * length + places, total, mask=places < length)


@triton.jit
def add_totals(table: tl.tensor, sums: tl.tensor) -> None:
    """A row is where the columns' sums start, how many each matrix has, and where the totals go."""
    fields, matrix = find_row(table, 3)
    source, width, target = fields
    lanes, total = tl.arange(0, _COLUMNS)[None, None, :], tl.zeros((1, 1, _COLUMNS), tl.float32)
    for start in range(0, width, _COLUMNS):
        total += tl.load(sums + source + matrix * width + start + lanes, mask=start + lanes < width, other=0)
    tl.store(sums + target + matrix, tl.sum(_along_rows(total)))


ADD_PARTS, ADD_TOTALS = Kernel(add_parts, {}, warps=2), Kernel(add_totals, {}, warps=1)


@functools.cache
def kernel_of(dtype: torch.dtype, aligned: bool) -> Kernel:
    return Kernel(sum_patches, {"DTYPE": DTYPES[dtype], "VECTOR": WIDEST_ACCESS // dtype.itemsize if aligned else 1}, 1)


class _Wave(NamedTuple):
    """Tensors whose partial sums fit the scratch together."""

    kernels: list[tuple[Kernel, Table]]
    additions: Table
    size: int


class FactorSums:
    """Its tables stay on the device, until a gradient's alignment changes."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._aligned: list[bool] = []

    def __call__(self, works: Sequence[Work], scalars: Scalars, sums: Factors) -> None:
        device, addresses = sums.values.device, [work.grad.data_ptr() for work in works]
        if addresses != self._addresses:
            if (aligned := list(map(_is_aligned, works))) != self._aligned:
                self._waves = list(_waves(works, aligned, scalars.values.shape[1], sums))
                self._totals = Table.of([_totals(work, sums) for work in works], device)
            self._on_device, self._addresses, self._aligned = upload(integers(addresses), device), addresses, aligned
        values, parts = (
            DeviceScalars.of(scalars, device).values,
            sums.values.new_empty(max(w.size for w in self._waves)),
        )
        for kernels, additions, _ in self._waves:
            for kernel, table in kernels:
                kernel.run(table.programs, table.words, self._on_device, values, parts)
            ADD_PARTS.run(additions.programs, additions.words, parts, sums.values)
        ADD_TOTALS.run(self._totals.programs, self._totals.words, sums.values)


def _is_aligned(work: Work) -> bool:
    return (work.grad.data_ptr() | work.state.layout.columns * work.grad.itemsize) % WIDEST_ACCESS == 0


def _totals(work: Work, sums: Factors) -> tuple[int, list[int]]:
    _, columns, totals = sums.starts[work.row].tolist()
    return work.state.layout.matrices, [columns, work.state.layout.columns, totals]


def _waves(works: Sequence[Work], aligned: Sequence[bool], scalar_count: int, sums: Factors) -> Iterator[_Wave]:
    rows: dict[Kernel, list[tuple[int, list[int]]]] = defaultdict(list)
    additions, size, device = [], 0, sums.values.device
    for number, work in enumerate(works):
        layout, starts = work.state.layout, []
        across, bands = part_counts(layout)
        for count, length, target in zip(
            (across, bands), (layout.height, layout.columns), sums.starts[work.row].tolist(), strict=False
        ):
            additions.append((layout.matrices * ceil_div(length, PATCH_COLUMNS), [size, count, length, target]))
            starts.append(size)
            size += layout.matrices * count * length
        fields = [number, work.row * scalar_count + SQUARE_GAIN, layout.height, layout.columns, *starts]
        rows[kernel_of(work.grad.dtype, aligned[number])].append((layout.matrices * across * bands, fields))
        if size >= MOST_PARTS or number + 1 == len(works):
            yield _Wave(
                [(kernel, Table.of(own, device)) for kernel, own in rows.items()], Table.of(additions, device), size
            )
            rows, additions, size = defaultdict(list), [], 0
