"""Sums of squares in two passes, each in a fixed order, so that a norm is the same in every run."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from leanadam.backends.triton import tiles
from leanadam.backends.triton.launch import INTERPRETED, Kernel, Row, find_row, launch, row
from leanadam.backends.triton.work import ALIGNMENT, DTYPES
from leanadam.tensors.layout import ceil_div

_PROGRAM = tl.constexpr(2**16)
_TILE = tl.constexpr(2**14 if INTERPRETED else 2**11)


@triton.jit
def sum_parts(table: tl.tensor, DTYPE: tl.constexpr, VECTOR: tl.constexpr) -> None:
    """A row is a tensor's address, its length in vectors, where its sums go, and whether only finite values count."""
    fields, program = find_row(table, 4)
    address, length, finite_only = tl.load(fields), tl.load(fields + 1), tl.load(fields + 3).to(tl.int32)
    squares, counts = tl.zeros((_TILE // VECTOR, VECTOR), tl.float32), tl.zeros((_TILE // VECTOR, VECTOR), tl.float32)
    start = program.to(tl.int64) * (_PROGRAM // VECTOR)
    stop = tl.minimum(start + _PROGRAM // VECTOR, length)
    while start < stop:
        vectors = start + tl.arange(0, _TILE // VECTOR)[:, None]
        inside = vectors < stop
        values = tiles.load_floats(
            ((address,), vectors * VECTOR + tl.arange(0, VECTOR)[None, :], inside, 0, 0), 0, DTYPE
        )
        counted = tl.where(tl.abs(values) < float("inf"), 0, finite_only) == 0
        squares += tl.where(counted, values * values, 0.0)
        counts += (counted & inside).to(tl.float32)
        start += _TILE // VECTOR
    sums = tl.load(fields + 2).to(tl.pointer_type(tl.float32)) + 2 * program
    tl.store(sums, tl.sum(tl.sum(squares, 1), 0))
    tl.store(sums + 1, tl.sum(tl.sum(counts, 1), 0))


@triton.jit
def add_up(table: tl.tensor) -> None:
    """A row is the address of a tensor's parts, their count, and the address of its total."""
    fields, _ = find_row(table, 3)
    parts, count = tl.load(fields).to(tl.pointer_type(tl.float32)), tl.load(fields + 1).to(tl.int32)
    sums, both, start = tl.zeros((256, 2), tl.float32), tl.arange(0, 2), tl.zeros_like(count)
    while start < count:
        numbers = start + tl.arange(0, 256)[:, None]
        sums += tl.load(parts + 2 * numbers + both[None, :], mask=numbers < count, other=0)
        start += 256
    tl.store(tl.load(fields + 2).to(tl.pointer_type(tl.float32)) + both, tl.sum(sums, 0))


ADD_UP = Kernel(add_up, {}, 128)


def kernel_of(dtype: torch.dtype, aligned: bool) -> Kernel:
    return Kernel(sum_parts, {"DTYPE": DTYPES[dtype], "VECTOR": ALIGNMENT // dtype.itemsize if aligned else 1}, 256)


def rehearse(dtype: torch.dtype, device: torch.device) -> None:
    sum_squares([torch.zeros(size, dtype=dtype, device=device) for size in (1, ALIGNMENT)], finite_only=False)


def sum_squares(tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
    """The tensors are on one device, and so is the result, in fp32."""
    device, counts = tensors[0].device, [ceil_div(tensor.numel(), _PROGRAM.value) for tensor in tensors]
    parts, totals = (torch.empty(size, 2, dtype=torch.float32, device=device) for size in (sum(counts), len(tensors)))
    rows: dict[tuple[torch.dtype, bool], list[Row]] = defaultdict(list)
    additions, address = [], parts.data_ptr()
    for number, (tensor, count) in enumerate(zip(tensors, counts, strict=True)):
        if count:
            aligned = (tensor.data_ptr() | tensor.nbytes) % ALIGNMENT == 0
            length = tensor.nbytes // ALIGNMENT if aligned else tensor.numel()
            rows[tensor.dtype, aligned].append(row(count, (tensor.data_ptr(), length, address, finite_only)))
        additions.append(row(1, (address, count, totals.data_ptr() + 8 * number)))
        address += 8 * count
    for kind, each in rows.items():
        launch(kernel_of(*kind), each, device)
    launch(ADD_UP, additions, device)
    return totals
