"""Sums of squares in two passes, each in a fixed order, so that a norm is the same in every run."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from leanadam.backends.triton.kernels import DTYPES, WIDEST_ACCESS, Kernel, Table, find_row, integers, upload
from leanadam.tensors.layout import ceil_div

_PROGRAM, _TILE = tl.constexpr(2**16), tl.constexpr(2**11)  # elements
_WIDEST_ACCESS = tl.constexpr(WIDEST_ACCESS)


@triton.jit
def sum_parts(table: tl.tensor, addresses: tl.tensor, DTYPE: tl.constexpr) -> None:
    """A row is a tensor's number and length, where its sums go, and whether only finite values count."""
    row, program = find_row(table, 4)
    number, length, parts, finite_only = row
    start = program.to(tl.int64) * _PROGRAM
    address = tl.load(addresses + number) + start * (DTYPE.primitive_bitwidth // 8)
    count, first = tl.minimum(length - start, _PROGRAM).to(tl.int32), address.to(tl.pointer_type(DTYPE))

    # Whole tiles of an aligned tensor are read in wide accesses. Either way each thread adds the same elements.
    whole = tl.where(address % _WIDEST_ACCESS == 0, count // _TILE, 0)
    sums, places = (tl.zeros((_TILE,), tl.float32), tl.zeros((_TILE,), tl.float32)), tl.arange(0, _TILE)
    aligned = tl.multiple_of((address & -_WIDEST_ACCESS).to(tl.pointer_type(DTYPE)), _WIDEST_ACCESS)
    for tile in range(whole):
        sums = _add(sums, tl.load(aligned + tile * _TILE + places), places >= 0, finite_only)
    for tile in range(whole, tl.cdiv(count, _TILE)):
        inside = tile * _TILE + places < count
        sums = _add(sums, tl.load(first + tile * _TILE + places, mask=inside, other=0), inside, finite_only)
    both = parts.to(tl.pointer_type(tl.float32)) + 2 * program
    tl.store(both, tl.sum(sums[0], 0))
    tl.store(both + 1, tl.sum(sums[1], 0))


@triton.jit
def _add(sums: tl.tuple, values: tl.tensor, inside: tl.tensor, finite_only: tl.tensor) -> tl.tuple:
    values = values.to(tl.float32)
    counted = inside & ((tl.abs(values) < float("inf")) | (finite_only == 0))
    return sums[0] + tl.where(counted, values * values, 0.0), sums[1] + counted.to(tl.float32)


@triton.jit
def add_up(table: tl.tensor, totals: tl.tensor) -> None:
    """A row is the address of a tensor's parts, and their count."""
    row, _ = find_row(table, 2)
    parts, count = row[0].to(tl.pointer_type(tl.float32)), row[1].to(tl.int32)
    sums, both = tl.zeros((256, 2), tl.float32), tl.arange(0, 2)
    for start in range(0, count, 256):
        numbers = start + tl.arange(0, 256)[:, None]
        sums += tl.load(parts + 2 * numbers + both[None, :], mask=numbers < count, other=0)
    tl.store(totals + 2 * tl.program_id(0) + both, tl.sum(sums, 0))


ADD_UP = Kernel(add_up, {}, warps=4)
SUM_PARTS = {dtype: Kernel(sum_parts, {"DTYPE": own}, warps=8) for dtype, own in DTYPES.items()}


class Sums:
    """Is called with tensors of the sizes and dtypes that it was made for. Their addresses may be other ones."""

    def __init__(self, tensors: Sequence[Tensor], finite_only: bool) -> None:
        self._device, counts = tensors[0].device, [ceil_div(tensor.numel(), _PROGRAM.value) for tensor in tensors]
        self._parts = torch.empty(sum(counts), 2, dtype=torch.float32, device=self._device)
        self._totals = self._parts.new_empty(len(tensors), 2)
        rows: dict[torch.dtype, list[tuple[int, tuple[int, ...]]]] = defaultdict(list)
        additions, address = [], self._parts.data_ptr()
        for number, (tensor, count) in enumerate(zip(tensors, counts, strict=True)):
            if count:
                rows[tensor.dtype].append((count, (number, tensor.numel(), address, finite_only)))
            additions.append((1, (address, count)))
            address += 8 * count
        self._tables = {dtype: Table.of(own, self._device) for dtype, own in rows.items()}
        self._additions = Table.of(additions, self._device)
        self._addresses: list[int] = []

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        """In fp32, on the device. The next call overwrites them."""
        if (addresses := [tensor.data_ptr() for tensor in tensors]) != self._addresses:
            self._on_device, self._addresses = upload(integers(addresses), self._device), addresses
        for dtype, table in self._tables.items():
            SUM_PARTS[dtype].run(table.programs, table.words, self._on_device)
        ADD_UP.run(self._additions.programs, self._additions.words, self._totals)
        return self._totals


def sum_squares(tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
    return Sums(tensors, finite_only)(tensors)


@functools.cache
def rehearse(dtype: torch.dtype, device: torch.device) -> None:
    sum_squares([torch.zeros(1, dtype=dtype, device=device)], finite_only=False)
