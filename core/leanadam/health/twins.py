"""Steps copies of sampled tiles beside the real ones, and compares them with fp32.

A tile's result doesn't depend on what it is stepped with, so a copy that gets the same gradients stays equal to it, bit
for bit. The real state, which may be in flight or on disk, is therefore read only once. A tile has up to three twins:

| Twin | Moments | Weights | Gives |
|---|---|---|---|
| coded | the run's format | fp32 | the direction of the run's step, before any weight is rounded |
| exact | fp32 | fp32 | the direction that fp32 state would have given |
| rounded | the run's format | the run's 16 bits, and their extra bits | what the weights have kept of the step |

The backends step all three, so there is no maths of any rule here, and the host waits for nothing.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanadam.backends import Backend, Backends, Scalars, Work
from leanadam.formats import FP32
from leanadam.formats.coding import Coding
from leanadam.formats.stored import Stored
from leanadam.health.sample import MOST_BLOCKS, PICK_SIZE, Pick
from leanadam.placement import Updater
from leanadam.rules import Rule
from leanadam.rules.base import DECAY, MOVES_WEIGHTS, STEP_SIZE
from leanadam.tensors.layout import Layout, Tile
from leanadam.tensors.ranges import read_range
from leanadam.tensors.shifts import fast_shifts
from leanadam.weights import WIDE

HISTORY = 100
"""The steps that the step error is averaged over, as in the shadow test."""

_CODED, _EXACT, _ROUNDED = range(3)
_CPU, _F32 = torch.device("cpu"), torch.float32


class Kind(NamedTuple):
    """What tiles share if their twins are stepped together."""

    rule: Rule
    coding: Coding
    dtype: torch.dtype
    device: torch.device
    """Where their update runs."""


class Sums(NamedTuple):
    """Of products of elements, with each tile weighted as if all were of one size."""

    steps: int
    history: Tensor
    """For each of the last steps: error times error, error times fp32's update, and that update times itself."""
    weights: Tensor
    """Over all steps: the same three, of the weights' rounding error and their movement."""


class Twins:
    """Each of its tensors has a row for each tile, so that the number of operations in a step is fixed."""

    def __init__(self, kind: Kind, backends: Backends) -> None:
        self.kind = kind
        coding = kind.coding
        self._codings = {
            _CODED: dataclasses.replace(coding, weights=WIDE),
            _EXACT: Coding(FP32, WIDE, 1, coding.buffers),
            **({} if coding.weights is WIDE else {_ROUNDED: coding}),
        }
        self._backends = {
            twin: backends.choose(kind.device, kind.rule, each, kind.dtype if twin == _ROUNDED else _F32, _F32)
            for twin, each in self._codings.items()
        }
        self.picks: list[Pick] = []
        self._tiles: list[tuple[Tile, Stored]] = []
        """With each is its state, less the tensors."""
        self._rows: dict[object, Tensor] = {}
        self._targets: list[tuple[Tensor, Tensor]]
        """Where each tile's weights and gradient go."""
        self._changed()
        self.forget_step()

    @property
    def is_rounded(self) -> bool:
        return _ROUNDED in self._codings

    def tensors(self) -> list[Tensor]:
        return list(self._rows.values())

    def start(self, pick: Pick, tile: Tile, state: Stored, count: int) -> None:
        """Follows a tile from this state on. If that is the state that its twin has, it goes on without a break."""
        self.move(self.kind.device)
        if pick not in self.picks or self._tiles[self.picks.index(pick)][0] != tile:
            self.keep_only([each for each in self.picks if each is not pick])
            blank = self._blank_row()
            self._rows = {key: _joined(self._rows.get(key), row) for key, row in blank.items()}
            self.picks.append(pick)
            self._tiles.append((tile, state._replace(tensors={})))
        slot = self.picks.index(pick)
        self._tiles[slot] = tile, state._replace(tensors={})
        self._changed()
        state = state.map(lambda tensor: _sent(tensor, self.kind.device))
        held = self._state(_CODED, slot).tensors
        is_same = torch.stack([(held[name] == state.tensors[name]).all() for name in held]).all()
        for name, moment in zip(state.coding.names, state.decode(count), strict=True):
            exact = self._state(_EXACT, slot).tensors[name]
            exact.copy_(torch.where(is_same, exact, moment))
        for twin in self._codings.keys() - {_EXACT}:
            for name, tensor in self._state(twin, slot).tensors.items():
                tensor.copy_(state.tensors[name])
        for key in self._rows.keys() & {"history", "steps", "totals"}:
            self._rows[key][slot].mul_(is_same)

    def keep_only(self, picks: Sequence[Pick] | set[Pick]) -> None:
        self.step()
        for slot in reversed([slot for slot, pick in enumerate(self.picks) if pick not in picks]):
            self._rows = {key: torch.cat([rows[:slot], rows[slot + 1 :]]) for key, rows in self._rows.items()}
            del self.picks[slot], self._tiles[slot]
            self._changed()

    def move(self, device: torch.device) -> None:
        self.step()
        if any(rows.device != device for rows in self._rows.values()):
            self._rows = {key: rows.to(device) for key, rows in self._rows.items()}
            self._changed()

    def take(self, places: Sequence[tuple[Pick, int]], works: Sequence[Work], scalars: Scalars) -> None:
        """Copies what these picks' works are about to be stepped with."""
        slots = [self.picks.index(pick) for pick, _ in places]
        if not self._taken.keys().isdisjoint(slots) or self._rows["grad"].device != self.kind.device:
            self.move(self.kind.device)
        if not self._targets:
            sizes, grads, weights = [tile.size for tile, _ in self._tiles], self._rows["grad"], self._rows["weights"]
            self._targets = [(weights[slot, :size], grads[slot, :size]) for slot, size in enumerate(sizes)]
        for slot, (_, row) in zip(slots, places, strict=True):
            tile = self._tiles[slot][0]
            for target, whole in zip(self._targets[slot], works[row][:2], strict=True):
                self._fetch(target, read_range(whole, tile.start, tile.stop))
            self._taken[slot] = scalars.values[row], scalars.counts[row]
        self._skipped = scalars.skipped

    def forget_step(self) -> None:
        self._taken: dict[int, tuple[Tensor, Tensor]] = {}
        """By slot: its scalars and its count."""
        self._arriving: list[tuple[Tensor, Tensor]] = []

    def step(self) -> None:
        """Steps the twins of the tiles that have been taken, whose real update must be over."""
        if not (taken := self._taken):
            return
        arriving, idle = self._arriving, tuple(map(torch.zeros_like, next(iter(taken.values()))))
        self.forget_step()
        values, counts = zip(*(taken.get(slot, idle) for slot in range(len(self.picks))), strict=True)
        scalars = Scalars(torch.stack(values), torch.stack(counts), self._skipped)
        for target, arrived in arriving:
            target.copy_(arrived)
        before = self._kept_weights()
        self._rows["directions"].copy_(before.unsqueeze(1))  # L2 decay reads them
        self._launch(sorted(taken), scalars)
        factors = _sent(scalars.values[:, : STEP_SIZE + 1].float(), self.kind.device)
        step_size = factors[:, STEP_SIZE, None]
        if scalars.skipped is not None:
            step_size = torch.where(scalars.skipped == 0, step_size, 0)
        has_moved = step_size != 0
        self._rows["steps"].add_(has_moved)
        if self.is_rounded:
            meant = before * factors[:, DECAY, None] + self._rows["directions"][:, _CODED] * step_size
            change = _error_and_base(self._kept_weights() - meant, meant.sub_(before))
            self._rows["totals"].add_(change.mul_(has_moved.unsqueeze(2)))
        coded, exact = self._rows["directions"].unbind(1)
        latest = torch.cat([_products(_error_and_base(coded - exact, exact)), step_size], dim=1)
        history = self._rows["history"]
        longer = torch.cat([latest.unsqueeze(1), history[:, :-1]], dim=1)
        history.copy_(torch.where(has_moved.unsqueeze(2), longer, history))

    def sums(self) -> Sums:
        """It waits for the device."""
        shares = torch.tensor([1 / tile.size for tile, _ in self._tiles], dtype=torch.float64, device=_CPU)
        history = self._rows["history"].cpu().double()
        history = (history[..., :3] * history[..., 3:].square() * shares.view(-1, 1, 1)).sum(0)
        weights = history.new_zeros(3)
        if self.is_rounded:
            weights = (_products(self._rows["totals"].cpu().double()) * shares.unsqueeze(1)).sum(0)
        return Sums(int(self._rows["steps"].cpu().max()), history, weights)

    def _changed(self) -> None:
        """Drops all that points into the rows."""
        self._targets = []
        self._launches: tuple[list[int], list[tuple[Updater, list[Work]]]] = [], []

    def _blank_row(self) -> dict[object, Tensor]:
        shapes: dict[object, tuple[tuple[int, ...], torch.dtype]] = {
            "grad": ((PICK_SIZE,), _F32),
            "weights": ((PICK_SIZE,), self.kind.dtype),
            "directions": ((2, PICK_SIZE), _F32),
            "history": ((HISTORY, 4), _F32),
            "steps": ((1,), torch.int32),
            **({"totals": ((2, PICK_SIZE), _F32)} if self.is_rounded else {}),
        }
        for twin, coding in self._codings.items():
            for spec in coding.specs:
                shapes[twin, spec.name] = ((MOST_BLOCKS if spec.per_block else PICK_SIZE) * spec.width,), spec.dtype
        return {
            key: torch.zeros(1, *shape, dtype=dtype, device=self.kind.device) for key, (shape, dtype) in shapes.items()
        }

    def _state(self, twin: int, slot: int) -> Stored:
        (tile, state), coding = self._tiles[slot], self._codings[twin]
        spans = {spec.name: spec.span(tile) for spec in coding.specs}
        tensors = {name: self._rows[twin, name][slot, : stop - start] for name, (start, stop) in spans.items()}
        if twin == _EXACT:
            state = state._replace(layout=Layout((1, tile.size), 1, by_row=True), first=0, row_gap=0)
        return state._replace(coding=coding, tensors=tensors, dtype=self.kind.dtype if twin == _ROUNDED else _F32)

    def _kept_weights(self) -> Tensor:
        mode = self.kind.coding.weights
        with fast_shifts(self.kind.device):
            return mode.load(self._rows["weights"], {spec.name: self._rows[_ROUNDED, spec.name] for spec in mode.specs})

    def _launch(self, slots: list[int], scalars: Scalars) -> None:
        """With no decay and a step size of 1, a step leaves the negated direction in place of the weights."""
        count = len(self.picks)
        values = scalars.values.repeat(2, 1)
        for column, value in ((DECAY, 0), (STEP_SIZE, 1), (MOVES_WEIGHTS, 1)):
            values[count:, column].fill_(value)
        both = Scalars(values, scalars.counts.repeat(2), scalars.skipped)
        if slots != self._launches[0]:
            works: dict[Backend, list[Work]] = defaultdict(list)
            for twin, backend in self._backends.items():
                for slot in slots:
                    weights, grad = self._targets[slot]
                    if twin != _ROUNDED:
                        weights = self._rows["directions"][slot, twin, : len(grad)]
                    row = slot if twin == _ROUNDED else count + slot
                    works[backend].append(Work(weights, grad, self._state(twin, slot), row))
            self._launches = slots, [(Updater(self.kind.rule, backend), own) for backend, own in works.items()]
        for updater, own in self._launches[1]:
            updater.begin(both)
            updater.update(own, repeats=True)

    def _fetch(self, target: Tensor, values: Tensor) -> None:
        if target.is_cpu and not values.is_cpu and _has_streams(values.device):
            # It has landed by the end of the update, which waits for the weights to follow.
            pinned = torch.empty(len(values), dtype=values.dtype, device=_CPU).pin_memory()
            self._arriving.append((target, pinned.copy_(values, non_blocking=True)))
        else:
            target.copy_(_sent(values, target.device))


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    """From the host, with no wait. The tensor may be overwritten at once."""
    if tensor.device == device or not (tensor.is_cpu and _has_streams(device)):
        return tensor.to(device)
    return tensor.clone().pin_memory().to(device, non_blocking=True)


def _has_streams(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "Stream")


def _joined(rows: Tensor | None, row: Tensor) -> Tensor:
    return row if rows is None else torch.cat([rows, row])


def _error_and_base(error: Tensor, base: Tensor) -> Tensor:
    """Side by side. An element whose error is not finite is zero in both: `non_finite_weights` tells of it."""
    return torch.stack([error, base + error * 0], dim=1).nan_to_num_(0, 0, 0)


def _products(pairs: Tensor) -> Tensor:
    """Not by a matrix product, which autocast and TF32 would round."""
    return torch.cat([pairs[:, :1].square().sum(2), (pairs * pairs[:, 1:]).sum(2)], dim=1)
