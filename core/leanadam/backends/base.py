"""The contract that every backend keeps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from leanadam.formats.coding import Coding
from leanadam.formats.factors import FACTORS, roots_of
from leanadam.formats.stored import Stored
from leanadam.rules import Rule
from leanadam.tensors.layout import Layout, Tile
from leanadam.tensors.ranges import read_range


class Work(NamedTuple):
    """One step of a parameter, or of a tile of it."""

    weights: Tensor
    grad: Tensor
    state: Stored
    row: int
    """The parameter's, in the step's `Scalars`."""
    direction: Tensor | None = None
    """What a transform has made, for its rule to commit. It is contiguous, and on the device of the weights."""

    def cut(self, tile: Tile, state: Stored | None = None, grad: Tensor | None = None) -> Work:
        """Views of what is contiguous, and copies of what isn't. `state` and `grad` are the tile's, if elsewhere."""
        grad = read_range(self.grad, tile.start, tile.stop) if grad is None else grad
        direction = None if self.direction is None else read_range(self.direction, tile.start, tile.stop)
        weights = read_range(self.weights, tile.start, tile.stop)
        return Work(weights, grad, state or self.state.cut(tile), self.row, direction)


def overlap(works: Sequence[Work]) -> bool:
    """Whether any share memory. They then take turns."""
    spans = sorted((work.weights.data_ptr(), work.weights.nbytes) for work in works)
    return any(start + size > following for (start, size), (following, _) in pairwise(spans))


class Factors(NamedTuple):
    """The factors of several parameters in one fp32 vector, or the sums that they are made of."""

    values: Tensor
    """Several such vectors may be stacked."""
    starts: Tensor
    """int64, on the host. For each parameter, where each of `FACTORS` starts."""

    def of(self, row: int, whole: Layout) -> dict[str, Tensor]:
        """Flat views, by name."""
        pairs = zip(FACTORS, self.starts[row].tolist(), strict=True)
        return {spec.name: self.values.view(-1)[start : start + math.prod(spec.shape(whole))] for spec, start in pairs}


class Scalars:
    """The numbers of one step, with a row for each parameter. Each tensor is on the host or on the works' device."""

    def __init__(self, values: Tensor, counts: Tensor, skipped: Tensor | None = None) -> None:
        self.values = values
        """fp64, with the rule's `ScalarRow` in each row."""
        self.counts = counts
        """int64: the steps that each parameter has taken before this one."""
        self.skipped = skipped
        """One int32, on the device. If it is not zero, a launch changes nothing."""
        self.factors: Factors | None = None
        """For factored state: as this step leaves them. They are on the device where it runs."""
        self.roots: Factors | None = None
        """Their `roots_of`."""
        self.copies: dict[object, object] = {}
        """For a backend to keep what it has made of them, since a step may have many launches."""

    def take_factors(self, factors: Factors) -> None:
        self.factors, self.roots = factors, factors._replace(values=roots_of(factors.values))

    def on_host(self) -> Scalars:
        """Of a step that is not skipped."""
        moved = Scalars(self.values.cpu(), self.counts.cpu())
        moved.factors, moved.roots = (
            each and each._replace(values=each.values.cpu()) for each in (self.factors, self.roots)
        )
        return moved

    @cached_property
    def rows(self) -> list[tuple[list[float], int]]:
        """Each row's values and count, read by the host."""
        return list(zip(self.values.tolist(), self.counts.tolist(), strict=True))


Launch = Callable[[Sequence[Work], Scalars], None]
"""Decodes, applies the rule and stores, in place. If it raises, it has changed nothing.

It takes the works that it was prepared for, at this step or a later one: only the addresses of weights, gradients and
directions, and the tensors of values that resize, may be other ones. It keeps no tensor of theirs alive.
"""


FactorSums = Callable[[Sequence[Work], Scalars, Factors], None]
"""Fills zeros with the sums that `formats/factor_sums.py` describes, for whole works that are not empty.

Every call has works of the same kinds. Only their gradients are read, which are on the device of the sums.
"""


class Backend(Protocol):
    """Takes plain, contiguous tensors that are all on one device."""

    takes_batches: bool
    """Whether a launch may have more than one work."""
    takes_device_scalars: bool
    """Whether `Scalars` may be on the device, where the host need not wait for them."""

    @property
    def name(self) -> str: ...

    def most_elements(self, coding: Coding, device: torch.device) -> int | None:
        """Of such state in one launch, which bounds the backend's scratch. `None` if it needs no scratch.

        A row's short last block counts as whole. The answer may change between steps, with the memory that is free.
        """

    def prepare(self, rule: Rule, works: Sequence[Work]) -> Launch:
        """Works out what will be the same at every step. The works either all have a limit, or none has.

        Works that have a limit share no memory.
        """

    def prepare_factor_sums(self) -> FactorSums: ...

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        """A row for each tensor: its sum of squares, and how many elements went into it."""
