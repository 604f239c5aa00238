"""One parameter's stored state, or a tile of it: the two behave alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from leanadam.formats import StateTile
from leanadam.layout import Layout, Tile
from leanadam.noise import Noise
from leanadam.plan import Plan
from leanadam.rules import Moments
from leanadam.strided import read_range

TILE = 2**18
"""Elements that torch operations take at a time. Their temporaries then stay within some tens of megabytes."""


class Stored(NamedTuple):
    plan: Plan
    layout: Layout
    tensors: Mapping[str, Tensor]
    seed: int
    stream: int
    step: int
    """The steps taken so far."""
    first: int
    """The index of its first element in the random stream."""

    @property
    def device(self) -> torch.device:
        return self.tensors[self.plan.specs[0].name].device

    def tiles(self, limit: int | None = None) -> Iterator[Tile]:
        return self.layout.tiles(limit or TILE)

    def cut(self, tile: Tile) -> Stored:
        tensors = {spec.name: read_range(self.tensors[spec.name], *spec.span(tile)) for spec in self.plan.specs}
        layout = Layout((tile.size // tile.columns, tile.columns), self.layout.block_size, by_row=True)
        return self._replace(layout=layout, tensors=tensors, first=self.first + tile.start)

    def noise(self) -> Noise:
        return Noise(self.seed, self.stream, self.step, self.first, self.layout.size, self.device)

    def as_tile(self) -> StateTile:
        """What formats see of the result of `cut`."""
        size, columns = self.layout.size, self.layout.columns
        return StateTile(self.tensors, size, columns, min(self.plan.block_size, columns), self.plan.amsgrad)

    def decode(self) -> Moments:
        return self.plan.format.decode(self.as_tile(), self.noise())

    def moments(self, start: int, stop: int) -> Moments:
        """Any range of elements, decoded. It need not start or end on a block."""
        parts = []
        for tile in self.layout.tiles(TILE, start, stop):
            wanted = slice(max(start - tile.start, 0), stop - tile.start)
            parts.append([moment[wanted] for moment in self.cut(tile).decode() if moment is not None])
        return Moments(*(torch.cat(pieces) for pieces in zip(*parts, strict=True)))
