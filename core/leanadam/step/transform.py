"""Steps parameters whose rule has a transform: a few of one shape at a time, which bounds the scratch."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from leanadam.backends import Backend, Scalars, Work
from leanadam.formats.coding import Coding
from leanadam.formats.stored import Stored
from leanadam.placement import Placement, Updater
from leanadam.rules.base import DECAY, MOVES_WEIGHTS, STEP_SIZE
from leanadam.rules.transform import DIRECTION_DTYPE, Transform, TransformedRule
from leanadam.tensors.exchange import Exchange
from leanadam.tensors.layout import ceil_div
from leanadam.tensors.shards import is_distributed, local
from leanadam.weights import NEAREST

BATCHED_ELEMENTS = 2**22
"""Units that are smaller than this are transformed together, up to this many elements at a time on each rank."""


class Chunk:
    """Parameters that are alike in shape, sharding and transform. Their directions are made side by side."""

    def __init__(self, transform: Transform, like: Tensor) -> None:
        self._transform, self._shape = transform, tuple(local(like).shape)
        self._unit = transform.unit_of(tuple(like.shape))
        self._exchange = Exchange(like, len(self._unit))
        stack_dims = like.ndim - len(self._unit)
        self._units_in_each, self._part = math.prod(self._shape[:stack_dims]), self._shape[stack_dims:]
        self._at_once = max(BATCHED_ELEMENTS // max(math.prod(self._unit), 1), 1) * self._exchange.ranks
        self.rows: list[int] = []

    @property
    def is_full(self) -> bool:
        return (len(self.rows) + 1) * self._units_in_each > self._at_once

    @property
    def is_shared(self) -> bool:
        """Whether ranks work on it together."""
        return self._exchange.ranks > 1

    def scratch_bytes(self) -> int:
        units = len(self.rows) * self._units_in_each
        own = ceil_div(min(units, self._at_once), self._exchange.ranks)
        elements = units * math.prod(self._part) + self._exchange.scratch_elements(own)
        return elements * DIRECTION_DTYPE.itemsize + own * self._transform.scratch_bytes(self._unit)

    def zeros(self, device: torch.device) -> Tensor:
        """With room for this rank's part of each parameter's direction."""
        return torch.zeros(len(self.rows), *self._shape, dtype=DIRECTION_DTYPE, device=device)

    def transform(self, directions: Tensor) -> None:
        if count := math.prod(self._unit) and len(self.rows) * self._units_in_each:
            for parts in directions.nan_to_num_(0, 0, 0).view(count, *self._part).split(self._at_once):
                self._exchange.apply(self._transform.apply, parts)


def chunks_of(pairs: Iterable[tuple[Tensor, Transform]]) -> list[Chunk]:
    """They follow from global shapes, so the ranks that share a unit come to the same ones."""
    kinds: dict[object, list[Chunk]] = defaultdict(list)
    for row, (param, transform) in enumerate(pairs):
        own = kinds[transform, param.shape, is_distributed(param) and (param.device_mesh, param.placements)]
        if not own or own[-1].is_full:
            own.append(Chunk(transform, param))
        own[-1].rows.append(row)
    return [chunk for own in kinds.values() for chunk in own]


def transform_scratch_bytes(pairs: Iterable[tuple[Tensor, Transform | None]], one_by_one: bool) -> int:
    """The most that a step takes for these parameters' transforms."""
    own = [(param, transform) for param, transform in pairs if transform]
    steps = [[pair] for pair in own] if one_by_one else [own]
    return max((chunk.scratch_bytes() for step in steps for chunk in chunks_of(step)), default=0)


class TransformUpdater:
    """Takes each chunk through the proposal, the transform and the commit."""

    def __init__(self, rule: TransformedRule, backend: Backend, chunks: Sequence[Chunk]) -> None:
        self._stages = [(chunk, Updater(rule.proposal, backend), Updater(rule, backend)) for chunk in chunks]

    def update(
        self, works: Sequence[Work], scalars: Scalars, device: torch.device, placement: Placement, stepped: list[int]
    ) -> None:
        """It adds the rows that have stepped to `stepped`, even if it raises. No other row has then changed."""
        values = scalars.values.clone()
        for column, value in ((DECAY, 0), (STEP_SIZE, -1), (MOVES_WEIGHTS, 1)):  # which moves zeros to the direction
            values[:, column].fill_(value)
        proposing = Scalars(values, scalars.counts, scalars.skipped)
        for chunk, proposer, committer in self._stages:
            directions = chunk.zeros(device)
            own = [works[row]._replace(direction=each) for row, each in zip(chunk.rows, directions, strict=True)]
            proposer.begin(proposing)
            placement.update(proposer, device, list(map(_proposal, own)))
            chunk.transform(directions)
            placement.step(committer, scalars, device, own, stepped)
            stepped += chunk.rows
            del directions, own  # before the next chunk's are made


def _proposal(work: Work) -> Work:
    assert work.direction is not None
    return Work(work.direction, work.grad, Stored(_moments_only(work.state.coding), *work.state[1:]), work.row)


@functools.cache
def _moments_only(coding: Coding) -> Coding:
    return dataclasses.replace(coding, weights=NEAREST)
