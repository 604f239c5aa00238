"""The contract that every backend keeps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from leanadam.layout import Tile
from leanadam.rules import Coefficients
from leanadam.stored import Stored
from leanadam.strided import read_range


class Work(NamedTuple):
    """One step of a parameter, or of a tile of it. `state.step` counts the steps before this one."""

    weights: Tensor
    grad: Tensor
    state: Stored
    coefficients: Coefficients
    rms: Tensor | None = None
    """For the RMS-scaled rule, if the host has not waited for it, and so has left it out of the coefficients."""

    def cut(self, tile: Tile, state: Stored | None = None) -> Work:
        """Views of what is contiguous, and copies of what isn't. `state` is the tile's, if that is elsewhere."""
        weights, grad = (read_range(tensor, tile.start, tile.stop) for tensor in (self.weights, self.grad))
        return Work(weights, grad, state or self.state.cut(tile), self.coefficients, self.rms)


def in_batches(works: Sequence[Work], limit: int) -> Iterator[list[Work]]:
    """Tiles of the works, at most `limit` elements at a time."""
    batch: list[Work] = []
    elements = 0
    for work in works:
        for tile in work.state.tiles(limit):
            if batch and elements + tile.size > limit:
                yield batch
                batch, elements = [], 0
            batch.append(work.cut(tile))
            elements += tile.size
    if batch:
        yield batch


class Backend(Protocol):
    """Takes plain, contiguous tensors of any size, and bounds its own scratch."""

    reads_rms: bool
    """Whether it takes `Work.rms`."""

    @property
    def name(self) -> str: ...

    def update(self, batch: Sequence[Work]) -> None:
        """Decodes, applies the rule and stores, in place."""

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        """A row for each tensor: its sum of squares, and how many elements went into it. They share one device."""
