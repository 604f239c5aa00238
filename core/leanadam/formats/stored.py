"""One parameter's stored tensors, or a tile of them: the two behave alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.formats.coding import Coding
from leanadam.tensors.layout import TILE, Layout, Tile, Window
from leanadam.tensors.noise import Indices, Noise, stream_key, stream_with_key
from leanadam.tensors.shards import Shard
from leanadam.tensors.shifts import fast_shifts


class Stored(NamedTuple):
    """All that it takes to decode them, given the step that wrote them. Before they are allocated, it has none."""

    coding: Coding
    layout: Layout
    tensors: Mapping[str, Any]
    seed: int
    stream: int
    first: int
    """The index of its first element in the random stream."""
    row_gap: int
    """The indices between one of its rows and the next, which belong to other ranks."""
    device: torch.device
    dtype: torch.dtype
    """Both are the parameter's."""
    is_resident: bool = False
    """Whether a swap leaves it on the device."""
    window: Window | None = None
    """Of a tile of factored state."""

    @classmethod
    def empty(
        cls, coding: Coding, shard: Shard, device: torch.device, dtype: torch.dtype, seed: int = 0, stream: int = 0
    ) -> Stored:
        layout = coding.layout(shard.shape, shard.local_shape)
        return cls(coding, layout, {}, seed, stream, *shard.origin(layout), device, dtype)

    @property
    def place(self) -> Window:
        """Where factored state lies among the rows and columns that its factors are for."""
        return self.window or Window(self.layout)

    def tiles(self, limit: int | None = None, start: int = 0, stop: int | None = None) -> Iterator[Tile]:
        return self.layout.tiles(limit or TILE, start, stop)

    def cut(self, tile: Tile) -> Stored:
        tensors = {spec.name: spec.cut(self.tensors[spec.name], tile) for spec in self.coding.specs}
        layout = Layout((tile.size // tile.columns, tile.columns), self.layout.block_size, by_row=True)
        first = self.first + tile.start + tile.start // self.layout.columns * self.row_gap
        window = self.place.onto(tile) if self.coding.is_factored else None
        return self._replace(layout=layout, tensors=tensors, first=first, window=window)

    def all_tensors(self) -> Iterator[Tensor]:
        return (tensor for spec in self.coding.specs for tensor in spec.tensors(self.tensors[spec.name]))

    def map(self, function: Callable[[Tensor], Tensor]) -> Stored:
        tensors = {spec.name: spec.map(function, self.tensors[spec.name]) for spec in self.coding.specs}
        return self._replace(tensors=tensors)

    def is_like(self, other: Stored) -> bool:
        """Whether the tensors of either could be the other's."""
        return (self.coding.format, self.coding.specs, self.layout) == (
            other.coding.format,
            other.coding.specs,
            other.layout,
        )

    def rests_on(self) -> torch.device:
        """The device of its first tensor. A swap may keep others elsewhere."""
        return next(self.all_tensors(), self).device

    def noise(self, step: int, device: torch.device | None = None) -> Noise:
        indices = Indices(self.first, self.layout.rows, self.layout.columns, self.row_gap)
        return Noise(self.seed, self.stream, step, indices, device or self.rests_on())

    def recounted(self, step: int, seed: int, new_step: int) -> Stored:
        """What `step` wrote, to be decoded alike under `seed` as if `new_step` had. Later steps' bits stay too."""
        if (seed, new_step) == (self.seed, step):
            return self
        return self._replace(
            seed=seed, stream=stream_with_key(stream_key(self.seed, self.stream, step), seed, new_step)
        )

    def without_moments(self) -> Stored:
        return self._replace(tensors={spec.name: self.tensors[spec.name] for spec in self.coding.weights.specs})

    def decode(self, step: int) -> list[Tensor]:
        """The moments of a result of `cut`."""
        device = self.rests_on()
        with fast_shifts(device):
            return self.coding.format.decode(self.map(lambda tensor: tensor.to(device)), self.noise(step))

    def moments(self, step: int, start: int, stop: int) -> list[Tensor]:
        """Any range of elements, decoded into new tensors. It need not start or end on a block."""
        parts = []
        for tile in self.tiles(TILE, start, stop):
            wanted = slice(max(start - tile.start, 0), stop - tile.start)
            parts.append([moment[wanted] for moment in self.cut(tile).decode(step)])
        return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]
