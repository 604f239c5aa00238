"""One parameter's stored state, or a tile of it: the two behave alike."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.formats import StateTile
from leanadam.layout import Layout, Per, Tile
from leanadam.noise import Indices, Noise
from leanadam.plans import Plan
from leanadam.rules import Moments
from leanadam.strided import read_range
from leanadam.weights import WeightMode

TILE = 2**17
"""Elements that torch operations take at a time. Their temporaries then stay within some tens of megabytes."""


class Pages:
    """A stretch of a list of pages. Replacing a page here replaces it there."""

    def __init__(self, pages: Pages | list[Tensor], start: int, stop: int) -> None:
        self._pages, self._range = pages, range(start, stop)

    def __len__(self) -> int:
        return len(self._range)

    def __iter__(self) -> Iterator[Tensor]:
        return (self._pages[index] for index in self._range)

    def __getitem__(self, index: int) -> Tensor:
        return self._pages[self._range[index]]

    def __setitem__(self, index: int, page: Tensor) -> None:
        self._pages[self._range[index]] = page


class Offloaded:
    """How `optimizer.state` shows what rests off its parameter's device. Trainers would move a tensor there."""

    __slots__ = ("value",)

    def __init__(self, value: Tensor | list[Tensor]) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "<offloaded: read it through state_dict() or moments()>"


def unwrapped(value: Any) -> Any:
    return value.value if type(value) is Offloaded else value


def tensors_in(value: Tensor | Pages | list[Tensor]) -> Iterable[Tensor]:
    return [value] if isinstance(value, Tensor) else value


class Stored(NamedTuple):
    plan: Plan
    layout: Layout
    tensors: Mapping[str, Any]
    seed: int
    stream: int
    step: int
    """The steps taken so far."""
    first: int
    """The index of its first element in the random stream."""
    row_gap: int
    """The indices between one of its rows and the next, which belong to other ranks."""

    @property
    def weights(self) -> WeightMode:
        return self.plan.weights

    @property
    def amsgrad(self) -> bool:
        return self.plan.amsgrad

    @property
    def device(self) -> torch.device:
        first = next(spec for spec in self.plan.specs if spec.per is Per.ELEMENT)
        device: torch.device = self.tensors[first.name].device
        return device

    def tiles(self, limit: int | None = None) -> Iterator[Tile]:
        return self.layout.tiles(limit or TILE)

    def cut(self, tile: Tile) -> Stored:
        tensors = {
            spec.name: (Pages if spec.per is Per.PAGE else read_range)(self.tensors[spec.name], *spec.span(tile))
            for spec in self.plan.specs
        }
        layout = Layout((tile.size // tile.columns, tile.columns), self.layout.block_size, by_row=True)
        first = self.first + tile.start + tile.start // self.layout.columns * self.row_gap
        return self._replace(layout=layout, tensors=tensors, first=first)

    def with_page_lists(self) -> Stored:
        """With lists of its own for its pages."""
        return self._replace(tensors={**self.tensors, **{name: list(self.tensors[name]) for name in self.plan.paged}})

    def noise(self, device: torch.device | None = None) -> Noise:
        indices = Indices(self.first, self.layout.rows, self.layout.columns, self.row_gap)
        return Noise(self.seed, self.stream, self.step, indices, device or self.device)

    def as_tile(self) -> StateTile:
        """What formats see of the result of `cut`."""
        size, columns = self.layout.size, self.layout.columns
        return StateTile(self.tensors, size, columns, min(self.plan.block_size, columns), self.plan.amsgrad)

    def in_one_place(self) -> Stored:
        """A tile with copies of whichever of its tensors are on another device than the first."""
        device = self.device
        moved = {
            name: value.to(device) if isinstance(value, Tensor) else [page.to(device) for page in value]
            for name, value in self.tensors.items()
            if any(tensor.device != device for tensor in tensors_in(value))
        }
        return self._replace(tensors={**self.tensors, **moved}) if moved else self

    def decode(self) -> Moments:
        return self.plan.format.decode(self.in_one_place().as_tile(), self.noise())

    def moments(self, start: int, stop: int) -> Moments:
        """Any range of elements, decoded. It need not start or end on a block."""
        parts = []
        for tile in self.layout.tiles(TILE, start, stop):
            wanted = slice(max(start - tile.start, 0), stop - tile.start)
            parts.append([moment[wanted] for moment in self.cut(tile).decode().present()])
        return Moments(*(torch.cat(pieces) for pieces in zip(*parts, strict=True)))
