"""How a tensor's elements fall into blocks and tiles, and how stored tensors are declared against that."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


CHUNK, HEADER_BYTES = 256, 8
"""A page has a header for each chunk of elements, and then at most a byte for each element of a chunk."""


def _longest_pages(size: int) -> int:
    return ceil_div(size, CHUNK) * (HEADER_BYTES + CHUNK)


class Tile(NamedTuple):
    """Consecutive elements in row-major order: whole rows, or whole blocks of one row."""

    start: int
    stop: int
    first_block: int
    stop_block: int
    columns: int
    """Blocks start afresh after this many elements."""

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Layout:
    """Blocks over the row-major elements of `shape`. The last block of a row may be short."""

    shape: tuple[int, ...]
    block_size: int
    by_row: bool
    """Whether each index of dimension 0 is a row. If not, the whole tensor is one."""

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.by_row else 1

    @cached_property
    def columns(self) -> int:
        return math.prod(self.shape[1:]) if self.by_row else self.size

    @property
    def blocks_per_row(self) -> int:
        return ceil_div(self.columns, self.block_size)

    @property
    def blocks_shape(self) -> tuple[int, ...]:
        if self.block_size == 1:
            return self.shape
        return (self.rows, self.blocks_per_row) if self.by_row else (self.blocks_per_row,)

    def tiles(self, limit: int, start: int = 0, stop: int | None = None) -> Iterator[Tile]:
        """Tiles of at most `limit` elements, or of one block, that cover the elements from `start` to `stop`."""
        stop = self.size if stop is None else stop
        if start >= stop:
            return
        columns, block, per_row = self.columns, self.block_size, self.blocks_per_row
        rows = range(start // columns, ceil_div(stop, columns))
        if columns <= limit and self.by_row:
            for row in rows[:: limit // columns]:
                end = min(row + limit // columns, rows.stop)
                yield Tile(row * columns, end * columns, row * per_row, end * per_row, columns)
            return
        stride = max(limit // block, 1)
        for row in rows:
            base = row * columns
            blocks = range(max(start - base, 0) // block, ceil_div(min(stop - base, columns), block))
            for first in blocks[::stride]:
                end = min(first + stride, blocks.stop)
                left, right = first * block, min(end * block, columns)
                yield Tile(base + left, base + right, row * per_row + first, row * per_row + end, right - left)


class Per(enum.Enum):
    ELEMENT = enum.auto()
    BLOCK = enum.auto()
    PAGE = enum.auto()
    """A list with a uint8 tensor for each block, whose length depends on its values."""


@dataclass(frozen=True)
class TensorSpec:
    """One stored tensor. It starts as zeros, which every format reads as zero moments.

    Only dtypes that NCCL and gloo can gather are used, so 16-bit integers are declared as pairs of bytes.
    """

    name: str
    dtype: torch.dtype
    per: Per = Per.ELEMENT
    width: int = 1
    """Entries for each element or block. More than one adds a last dimension."""
    moments: tuple[str, ...] = ()
    """The moments that it helps to hold."""

    def shape(self, layout: Layout) -> tuple[int, ...]:
        outer = layout.shape if self.per is Per.ELEMENT else layout.blocks_shape
        return outer if self.width == 1 else (*outer, self.width)

    def nbytes(self, layout: Layout) -> int:
        """For pages, an upper bound."""
        if self.per is Per.PAGE:
            return _longest_pages(layout.size)
        return math.prod(self.shape(layout)) * self.dtype.itemsize

    def tile_bytes(self, tile: Tile) -> int:
        start, stop = self.span(tile)
        return _longest_pages(tile.size) if self.per is Per.PAGE else (stop - start) * self.dtype.itemsize

    def zeros(self, layout: Layout, device: torch.device) -> Any:
        if self.per is not Per.PAGE:
            return torch.zeros(self.shape(layout), dtype=self.dtype, device=device)
        lengths = (ceil_div(tile.size, CHUNK) * HEADER_BYTES for tile in layout.tiles(layout.block_size))
        return [torch.zeros(length, dtype=self.dtype, device=device) for length in lengths]

    def span(self, tile: Tile) -> tuple[int, int]:
        """The tile's part of the flattened tensor, or of the list of pages."""
        start, stop = (tile.start, tile.stop) if self.per is Per.ELEMENT else (tile.first_block, tile.stop_block)
        return start * self.width, stop * self.width
