"""How a tensor's elements fall into blocks, which share scales, and tiles, which are worked on at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


TILE = 2**17
"""Elements that torch operations take at a time. Their temporaries then stay within some tens of megabytes."""


class Tile(NamedTuple):
    """Consecutive elements in row-major order: whole rows, or whole blocks of one row."""

    start: int
    stop: int
    first_block: int
    stop_block: int
    columns: int
    """Blocks start afresh after this many elements."""
    row_length: int
    """In the layout that it is cut from."""

    @property
    def size(self) -> int:
        return self.stop - self.start


class Window(NamedTuple):
    """Where a tile starts among the rows and columns of all that this rank holds of a tensor."""

    whole: Layout
    row: int = 0
    column: int = 0

    def onto(self, tile: Tile) -> Window:
        row, column = divmod(tile.start, tile.row_length)
        return Window(self.whole, self.row + row, self.column + column)


@dataclass(frozen=True)
class Layout:
    """Blocks over the row-major elements of `shape`. The last block of a row may be short."""

    shape: tuple[int, ...]
    block_size: int
    by_row: bool
    """Whether each index of the first `row_dims` dimensions is a row. If not, the whole tensor is one."""
    row_dims: int = 1

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def rows(self) -> int:
        return math.prod(self.shape[: self.row_dims]) if self.by_row else 1

    @property
    def height(self) -> int:
        """The rows of one matrix. A tensor with several `row_dims` is a stack of matrices."""
        return self.shape[self.row_dims - 1] if self.by_row else 1

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[: self.row_dims - 1])

    @cached_property
    def columns(self) -> int:
        return math.prod(self.shape[self.row_dims :]) if self.by_row else self.size

    @property
    def blocks_per_row(self) -> int:
        return ceil_div(self.columns, self.block_size)

    @cached_property
    def padding(self) -> float:
        """How many times larger it would be if each row's short last block were whole."""
        is_ragged = self.by_row and self.columns > self.block_size
        return self.blocks_per_row * self.block_size / self.columns if is_ragged else 1.0

    @property
    def blocks_shape(self) -> tuple[int, ...]:
        if self.block_size == 1:
            return self.shape
        return (*self.shape[: self.row_dims], self.blocks_per_row) if self.by_row else (self.blocks_per_row,)

    def part(self, box: tuple[slice, ...], group: int) -> tuple[slice, ...]:
        """Where a box of elements lies in a tensor with an entry for each `group` columns of a row.

        The box must be whole in every dimension after the first that is not a row's.
        """
        columns, inner = box[self.row_dims], math.prod(self.shape[self.row_dims + 1 :])
        return *box[: self.row_dims], slice(columns.start * inner // group, ceil_div(columns.stop * inner, group))

    def tiles(self, limit: int, start: int = 0, stop: int | None = None) -> Iterator[Tile]:
        """Tiles of at most `limit` elements, or of one block, that cover the elements from `start` to `stop`."""
        stop = self.size if stop is None else stop
        if start >= stop:
            return
        columns, block, per_row = self.columns, self.block_size, self.blocks_per_row
        rows = range(start // columns, ceil_div(stop, columns))
        if columns <= limit and self.by_row:
            if start % columns:
                yield from self.tiles(columns - 1, start, min((rows.start + 1) * columns, stop))
                rows = rows[1:]
            for row in rows[:: limit // columns]:
                end = min(row + limit // columns, rows.stop)
                yield Tile(row * columns, end * columns, row * per_row, end * per_row, columns, columns)
            return
        stride = max(limit // block, 1)
        for row in rows:
            base = row * columns
            blocks = range(max(start - base, 0) // block, ceil_div(min(stop - base, columns), block))
            for first in blocks[::stride]:
                end = min(first + stride, blocks.stop)
                left, right = first * block, min(end * block, columns)
                yield Tile(base + left, base + right, row * per_row + first, row * per_row + end, right - left, columns)
