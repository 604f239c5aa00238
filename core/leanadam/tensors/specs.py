"""Declarations of stored tensors. Placements allocate from them, and checkpoints and reports read the same ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from leanadam.tensors.layout import Layout, Tile
from leanadam.tensors.ranges import read_range


@dataclass(frozen=True)
class TensorSpec:
    """One stored value, and all that can be done to it without knowing what it means.

    It starts as zeros, which every format reads as zero moments. Only dtypes that NCCL and gloo can gather are used, so
    16-bit integers are declared as pairs of bytes.
    """

    name: str
    dtype: torch.dtype
    width: int = 1
    """Entries for each element or block. More than one adds a last dimension."""
    moments: tuple[str, ...] = ()
    """The moments that it helps to hold."""
    per_block: bool = False

    resizes: ClassVar[bool] = False
    """Whether the value is a list of tensors that each step replaces with others, of other sizes."""
    elements_in_entry: ClassVar[int] = 1
    is_shared: ClassVar[bool] = False
    """Whether every tile needs all of it. Launches then only read it, and it rests where they run."""

    def summed_dims(self, layout: Layout) -> tuple[int, ...]:
        """Those of the parameter's along which it has one value, which every shard then holds."""
        return ()

    def shape(self, layout: Layout) -> tuple[int, ...]:
        outer = layout.blocks_shape if self.per_block else layout.shape
        return outer if self.width == 1 else (*outer, self.width)

    def nbytes(self, layout: Layout) -> int:
        """If it resizes, an upper bound."""
        return math.prod(self.shape(layout)) * self.dtype.itemsize

    def tile_bytes(self, tile: Tile) -> int:
        """The room that a tile's part takes during a step."""
        start, stop = self.span(tile)
        return (stop - start) * self.dtype.itemsize

    def span(self, tile: Tile) -> tuple[int, int]:
        """The tile's part of the flattened value."""
        start, stop = (tile.first_block, tile.stop_block) if self.per_block else (tile.start, tile.stop)
        return start * self.width, stop * self.width

    def zeros(self, layout: Layout, device: torch.device) -> Any:
        return torch.zeros(self.shape(layout), dtype=self.dtype, device=device)

    def cut(self, value: Any, tile: Tile) -> Any:
        return read_range(value, *self.span(tile))

    def part(self, layout: Layout, box: tuple[slice, ...]) -> tuple[slice, ...]:
        """The index of the values for a box of elements, which cuts no block."""
        return layout.part(box, layout.block_size) if self.per_block and layout.block_size > 1 else box

    def spread(self) -> TensorSpec:
        """Its form where each element is a block, in which there is nothing to pack."""
        return TensorSpec(*astuple(self))

    def tensors(self, value: Any) -> Iterable[Tensor]:
        return (value,)

    def map(self, function: Callable[[Tensor], Tensor], value: Any) -> Any:
        return function(value)

    def assign(self, target: Any, source: Any, non_blocking: bool = False) -> None:
        """Gives `target` the contents of `source`, which may be on another device."""
        target.copy_(source, non_blocking)

    def adopt(self, target: Any, scratch: Any) -> None:
        """As `assign`, from a value on the same device that nobody else will use. It takes no memory."""
        target.copy_(scratch)

    def check(self, value: Any, layout: Layout, check_tensor: Callable[[Any, tuple[int, ...] | None], Tensor]) -> Any:
        """A value of unknown origin, with each of its tensors passed through `check_tensor` with the right shape."""
        return check_tensor(value, self.shape(layout))

    def for_each_element(self, value: Any, layout: Layout) -> Tensor:
        """A tile's value with an entry for each element. Scales are repeated along their blocks."""
        rows: Tensor = value.view(-1, self.width)
        return rows[block_numbers(layout, rows.device)] if self.per_block and layout.block_size > 1 else rows

    def packed(self, entries: Tensor, layout: Layout) -> Tensor:
        """Undoes `for_each_element`, for a value that is not per block."""
        return entries.reshape(-1)


def block_numbers(layout: Layout, device: torch.device) -> Tensor:
    """The block of each element."""
    row_starts = torch.arange(layout.rows, device=device) * layout.blocks_per_row
    return (row_starts[:, None] + torch.arange(layout.columns, device=device) // layout.block_size).view(-1)
