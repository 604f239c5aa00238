"""Hands a step's tiles to a backend as it needs them, and finishes any parameter that an exception leaves half done."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanadam.backends import Backend, Launch, Scalars, Work
from leanadam.backends.base import overlap
from leanadam.backends.reference import TorchBackend
from leanadam.formats.coding import Coding
from leanadam.formats.stored import Stored
from leanadam.rules import Rule
from leanadam.tensors.layout import TILE, Tile
from leanadam.tensors.ranges import copy_from_range, copy_to_range, read_range
from leanadam.tensors.subclasses import is_lazy, plain

_UPLOAD = 2**21  # elements of a gradient that come back from the host at a time

_weights, _grad = operator.attrgetter("weights"), operator.attrgetter("grad")


class Part(NamedTuple):
    """A tile of a work, with its state, and its gradient if that has been brought from elsewhere."""

    work: Work
    tile: Tile
    state: Stored
    grad: Tensor | None = None


class _Prepared(NamedTuple):
    """Which works the backend takes whole and as they are, and the launch for those."""

    traits: list[list[bool]]
    direct: list[int]
    launch: Launch | None
    sizes: list[tuple[int, int]]
    rest: list[int]


class Updater:
    """For parameters that share a rule and a backend. A parameter's tiles must come in order."""

    scalars: Scalars

    def __init__(self, rule: Rule, backend: Backend) -> None:
        self.rule, self.backend = rule, backend
        self._prepared: _Prepared | None = None
        self._done: list[tuple[int, int]] = []
        """The row and the size of each work that this step has launched."""
        self._limits: dict[tuple[Coding, torch.device], int | None] = {}

    def begin(self, scalars: Scalars) -> None:
        self.scalars, self._done, self._limits = scalars, [], {}

    def update(self, works: Sequence[Work], repeats: bool = False) -> None:
        """Steps works whose weights and state are on one device. The gradient is there too, or on the host.

        If it `repeats`, the works are the same parameters with the same state at every call.
        """
        traits, prepared = _traits(works), self._prepared
        if not (repeats and prepared and prepared.traits == traits):
            prepared = self._prepare(works, traits)
            self._prepared = prepared if repeats else self._prepared
        if prepared.launch:
            prepared.launch([works[index] for index in prepared.direct] if prepared.rest else works, self.scalars)
            self._done += prepared.sizes
        for batch in self._batches([works[index] for index in prepared.rest if _is_direct(works[index])]):
            self._launch(batch)
        for work in (works[index] for index in prepared.rest if not _is_direct(works[index])):
            self._update_through_copies(work, work.state, 0, None)

    def update_tiles(self, parts: Sequence[Part]) -> None:
        self.update([work.cut(tile, state, grad) for work, tile, state, grad in parts if _is_flat(work)])
        for work, tile, state, grad in (part for part in parts if not _is_flat(part.work)):
            self._update_through_copies(work, state, tile.start, grad)

    def finish(self, works: Sequence[Work]) -> set[int]:
        """After an exception: the rows that have stepped. One that was begun is finished, with no device memory."""
        if self.scalars.skipped is not None and self.scalars.skipped.item():
            return set()
        done: Counter[int] = Counter()
        for row, size in self._done:
            done[row] += size
        scalars, backend = self.scalars.on_host(), TorchBackend()
        for work in (work for work in works if done[work.row]):
            for tile in work.state.tiles(start=done[work.row]):
                home = work.state.cut(tile)
                weights, grad = (_on_host(tensor, tile.start, tile.size) for tensor in (work.weights, work.grad))
                direction = None if work.direction is None else _on_host(work.direction, tile.start, tile.size)
                part = Work(weights, grad, home.map(Tensor.cpu), work.row, direction)
                backend.prepare(self.rule, [part])([part], scalars)
                copy_to_range(work.weights, tile.start, weights)
                for spec in home.coding.specs:
                    spec.adopt(home.tensors[spec.name], part.state.tensors[spec.name])
        return {row for row, size in done.items() if size}

    def _prepare(self, works: Sequence[Work], traits: list[list[bool]]) -> _Prepared:
        is_whole = [self.backend.takes_batches and not self._limit(work) and _is_direct(work) for work in works]
        direct, rest = ([index for index, each in enumerate(is_whole) if each is wanted] for wanted in (True, False))
        launch = self.backend.prepare(self.rule, [works[index] for index in direct]) if direct else None
        return _Prepared(traits, direct, launch, [(works[i].row, works[i].state.layout.size) for i in direct], rest)

    def _batches(self, works: Sequence[Work]) -> Iterator[list[Work]]:
        """Tiles of the works, as many at a time as the backend takes."""
        batch: list[Work] = []
        filled, takes_several = 0.0, self.backend.takes_batches and not overlap(works)
        for work in works:
            limit = self._limit(work) or work.state.layout.size
            for tile in work.state.tiles(limit):
                if batch and (filled + tile.size / limit > 1 or not takes_several):
                    yield batch
                    batch, filled = [], 0.0
                batch.append(work.cut(tile))
                filled += tile.size / limit
        if batch:
            yield batch

    def _update_through_copies(self, whole: Work, state: Stored, start: int, brought: Tensor | None) -> None:
        """For what the backend can't take as it is. `state` and `brought` are of `whole`'s elements from `start`."""
        limit = 4 * TILE if brought is not None or whole.grad.device == whole.weights.device else _UPLOAD
        for tile in state.tiles(min(limit, self._limit(whole) or limit)):
            grad = None if brought is None else read_range(brought, tile.start, tile.stop)
            part = whole.cut(tile._replace(start=start + tile.start, stop=start + tile.stop), state.cut(tile), grad)
            weights, grad = plain(part.weights), plain(part.grad)
            if not _is_readable(grad, weights):
                narrows = grad.dtype is torch.float64 and weights.dtype is not torch.float64
                grad = (grad.float() if narrows else grad).to(weights.device)
            self._launch([part._replace(weights=weights, grad=grad)])
            if weights is not part.weights or not whole.weights.is_contiguous():
                copy_to_range(whole.weights, start + tile.start, weights)

    def _limit(self, work: Work) -> int | None:
        """The backend is asked once a step, since it may ask the driver how much memory is free."""
        if (key := (work.state.coding, work.weights.device)) not in self._limits:
            self._limits[key] = self.backend.most_elements(*key)
        return (limit := self._limits[key]) and int(limit / work.state.layout.padding)

    def _launch(self, works: Sequence[Work]) -> None:
        self.backend.prepare(self.rule, works)(works, self.scalars)
        self._done += [(work.row, work.state.layout.size) for work in works]


def _traits(works: Sequence[Work]) -> list[list[bool]]:
    """What `_is_direct` goes by that a launch plan doesn't watch, in loops that run in C."""
    weights, grads = list(map(_weights, works)), list(map(_grad, works))
    return [
        list(map(Tensor.is_contiguous, weights + grads)),
        list(map(Tensor.is_neg, grads)),
        list(map(Tensor._is_zerotensor, grads)),
    ]


def _is_direct(work: Work) -> bool:
    return (
        _is_flat(work) and _is_readable(work.grad, work.weights) and not (is_lazy(work.grad) or is_lazy(work.weights))
    )


def _is_flat(work: Work) -> bool:
    """Whether its tiles are views."""
    return work.weights.is_contiguous() and work.grad.is_contiguous()


def _is_readable(grad: Tensor, weights: Tensor) -> bool:
    return grad.is_cpu == weights.is_cpu and (grad.dtype is not torch.float64 or weights.dtype is torch.float64)


def _on_host(tensor: Tensor, start: int, size: int) -> Tensor:
    part = torch.empty(size, dtype=tensor.dtype, device="cpu")
    copy_from_range(part, tensor, start)
    return part
