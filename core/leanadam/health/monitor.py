"""`monitor=True`: keeps twins of a sample of tiles in step with the run, whatever is done to its state."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from leanadam.backends import Backends, Scalars, Work
from leanadam.formats.dense import BF16, FP32, FP64
from leanadam.formats.lossless import LOSSLESS
from leanadam.formats.stored import Stored
from leanadam.health.sample import SMALLEST_TENSOR, Pick, Sample
from leanadam.health.twins import Kind, Sums, Twins
from leanadam.placement import Placement
from leanadam.rules import Rule
from leanadam.state.entry import ParamState
from leanadam.state.shown import COUNT
from leanadam.tensors.layout import Layout, Tile


class Watched(Protocol):
    """Parameters that are updated together."""

    rule: Rule
    params: list[Tensor]
    is_subclass: bool
    before_update: Callable[[Sequence[Work], Scalars], None] | None


_Part = tuple[Watched, Sequence[Tensor], Sequence[ParamState]]


class _Following(NamedTuple):
    twins: Twins
    counter: object
    """The entry's, which is replaced whenever its state is loaded, converted or moved."""
    versions: list[int]
    """Of dense moments, which programs write to in place."""


class Monitor:
    def __init__(self, backends: Backends, placement: Placement) -> None:
        self._backends, self._placement = backends, placement
        self._sample = Sample()
        self._twins: dict[Kind, Twins] = {}
        self._following: dict[Pick, _Following] = {}
        self._places: weakref.WeakKeyDictionary[Watched, list[tuple[Pick, int]]] = weakref.WeakKeyDictionary()
        """Each batch's picks, with the rows of their parameters."""
        self.obstacle: str | None = None
        """Why it has no figures. Those of only some of the tensors would pass for the whole run's."""

    @contextlib.contextmanager
    def watching(self, parts: Sequence[_Part], trained: Container[Tensor]) -> Iterator[None]:
        """For the update of these batches, each with its gradients and entries. `trained` are all that have state."""
        picked = self._before_update(parts, trained)
        try:
            yield
        except BaseException:
            self._lose_track()
            raise
        finally:
            for batch, _, _ in parts:
                batch.before_update = None
        self._after_update(picked)

    def _before_update(self, parts: Sequence[_Part], trained: Container[Tensor]) -> list[tuple[Pick, ParamState]]:
        with self._guarded():
            if not all(batch in self._places for batch, _, _ in parts):
                self._include(parts, trained)
            picked = []
            for batch, _, entries in parts:
                for pick, row in self._places[batch]:
                    known, entry = self._following.get(pick), entries[row]
                    if not (known and known.counter is entry.counter and known.versions == _versions(entry)):
                        self._start(pick, batch.rule, entry)
                    picked.append((pick, entry))
        for batch, _, _ in parts:
            batch.before_update = functools.partial(self._take, self._places[batch])
        return picked

    def _after_update(self, picked: Sequence[tuple[Pick, ParamState]]) -> None:
        for pick, entry in picked:
            self._following[pick].versions[:] = _versions(entry)

    def end_step(self) -> None:
        with self._guarded():
            for twins in self._twins.values():
                twins.step()

    def evict(self) -> None:
        """Leaves nothing on the device."""
        with self._guarded():
            for twins in self._twins.values():
                twins.move(torch.device("cpu"))

    def tensors(self) -> list[Tensor]:
        return [tensor for twins in self._twins.values() for tensor in twins.tensors()]

    def sums(self) -> dict[Kind, Sums]:
        return {kind: twins.sums() for kind, twins in self._twins.items() if twins.picks}

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except BaseException:
            self._twins, self._following = {}, {}  # they may be torn
            raise

    def _lose_track(self) -> None:
        """Nothing tells which tiles have stepped, so each is compared with its twin before the next step."""
        for twins in self._twins.values():
            twins.forget_step()
        self._following = {pick: known._replace(counter=None) for pick, known in self._following.items()}

    def _include(self, parts: Sequence[_Part], trained: Container[Tensor]) -> None:
        sizes = []
        for batch, _, entries in parts:
            large = [
                (param, entry.stored.layout.size)
                for param, entry in zip(batch.params, entries, strict=True)
                if param.numel() >= SMALLEST_TENSOR and entry.stored and entry.stored.coding.format is not FP64
            ]
            if large and not batch.rule.is_elementwise:
                self.obstacle = f"the '{batch.rule.name}' rule's step of a few rows depends on all the others"
            elif large and batch.is_subclass:
                self.obstacle = "a weight or a gradient is a tensor subclass, which rounds in its own way"
            sizes += large
        picks = self._sample.update((), ()) if self.obstacle else self._sample.update(sizes, trained)
        if not picks.issuperset(self._following):
            for twins in self._twins.values():
                twins.keep_only(picks)
            self._following = {pick: known for pick, known in self._following.items() if pick in picks}
        for places in self._places.values():
            places[:] = [place for place in places if place[0] in picks]
        for batch, _, _ in parts:
            self._places[batch] = [
                (pick, row) for row, param in enumerate(batch.params) for pick in self._sample.of(param)
            ]

    def _start(self, pick: Pick, rule: Rule, entry: ParamState) -> None:
        assert entry.stored
        entry.claim()
        if not entry.stored.coding.format.is_dense:  # decoding replays the last step's random bits
            entry.settle()
        tile, state = _picked(pick, entry.stored, entry.counter[COUNT])
        kind = Kind(rule, state.coding, state.dtype, self._placement.updates_on(state.device))
        twins = self._twins[kind] = self._twins.get(kind) or Twins(kind, self._backends)
        if (known := self._following.get(pick)) and known.twins is not twins:
            known.twins.keep_only({*known.twins.picks} - {pick})
        twins.start(pick, tile, state, entry.counter[COUNT])
        self._following[pick] = _Following(twins, entry.counter, [])

    def _take(self, places: Sequence[tuple[Pick, int]], works: Sequence[Work], scalars: Scalars) -> None:
        by_twins = defaultdict(list)
        for pick, row in places:
            by_twins[self._following[pick].twins].append((pick, row))
        with self._guarded():
            for twins, own in by_twins.items():
                twins.take(own, works, scalars)


def _picked(pick: Pick, stored: Stored, count: int) -> tuple[Tile, Stored]:
    """Lossless state, whose pages are larger than a pick, comes in the dense format that has the same values."""
    if not stored.coding.resized:
        return (tile := pick.tile(stored.layout)), stored.cut(tile)
    dense = FP32 if stored.coding.format is LOSSLESS else BF16
    coding = dataclasses.replace(stored.coding, format=dense, block_size=1)
    tile = pick.tile(dataclasses.replace(stored.layout, block_size=1))
    moments = zip(coding.names, stored.moments(count, tile.start, tile.stop), strict=True)
    tensors = {name: moment.to(dense.dtype) for name, moment in moments}
    tensors |= {spec.name: spec.cut(stored.tensors[spec.name], tile) for spec in coding.weights.specs}
    layout = Layout((1, tile.size), 1, by_row=True)
    return tile, stored._replace(coding=coding, layout=layout, tensors=tensors, first=stored.first + tile.start)


def _versions(entry: ParamState) -> list[int]:
    tensors = entry.stored.tensors.values() if entry.stored and entry.stored.coding.format.is_dense else ()
    return [each._version for each in tensors if not each.is_inference()]
