"""The stage before the update of factored state: from sums over a gradient's rows and columns to the new factors.

Every tile of a parameter reads the same factors, old and new. So the new ones wait in scratch, and go into the state
when the step is counted.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from leanadam.backends import Backend, Backends, Scalars, Work
from leanadam.backends.base import Factors, FactorSums
from leanadam.formats.factor_sums import MOST_PARTS, part_counts
from leanadam.formats.factors import COLUMNS, FACTORS, ROWS, TOTALS
from leanadam.formats.stored import Stored
from leanadam.rules.base import SQUARE_DECAY
from leanadam.tensors.shards import complete_sums, is_distributed
from leanadam.tensors.subclasses import is_lazy

_VECTOR = 16  # a kernel reads up to this many column factors at once
_COPIES = 10  # of the factors: the old ones, the sums, the new ones, their roots, and what it takes to make those


def reduction_scratch_bytes(states: Iterable[Stored], one_by_one: bool) -> int:
    """The most that a step takes for the new factors of those that are factored."""
    layouts = [state.layout for state in states if state.coding.is_factored]
    copies = [_COPIES * (sum(math.prod(spec.shape(each)) for spec in FACTORS) + _VECTOR) for each in layouts]
    parts = [each.matrices * sum(map(operator.mul, part_counts(each), (each.height, each.columns))) for each in layouts]
    together = sum(copies) + min(sum(parts), MOST_PARTS + max(parts, default=0))
    return torch.float32.itemsize * (max(map(operator.add, copies, parts), default=0) if one_by_one else together)


class Reduction:
    """Of one batch. All its factors lie in one vector: for each parameter its columns, rows, totals and padding."""

    def __init__(
        self, params: Sequence[Tensor], groups: Sequence[int], works: Sequence[Work], backends: Backends
    ) -> None:
        self._params, self._backends = params, backends
        self._device = works[0].state.tensors[ROWS.name].device
        zeros = torch.zeros(_VECTOR, dtype=torch.float32, device=self._device)
        self._paddings, starts, bounds = [], [], [0]
        for work in works:
            rows, columns, totals = (math.prod(spec.shape(work.state.layout)) for spec in FACTORS)
            self._paddings.append(zeros[: -(columns + rows + totals) % _VECTOR])
            starts.append((bounds[-1] + columns, bounds[-1], bounds[-1] + columns + rows))
            bounds.append(starts[-1][2] + totals + len(self._paddings[-1]))
        self._starts = torch.tensor(starts, dtype=torch.int64, device="cpu")
        firsts = [next(rows) for _, rows in itertools.groupby(range(len(works)), groups.__getitem__)]
        self._groups = [
            (row, slice(bounds[row], bounds[stop])) for row, stop in itertools.pairwise([*firsts, len(works)])
        ]
        """Each one's first row, and its part of the vector."""
        self._traits: object = None
        self._summers: list[tuple[FactorSums, list[int]]] = []

    def new_factors(self, works: Sequence[Work], scalars: Scalars) -> Factors:
        """It changes nothing. Every rank that shares one of the parameters must call it."""
        old = _flatten_dense_tensors(self._tensors(works))
        new, sums = torch.empty_like(old), self._sums(works, scalars, len(old))
        if is_distributed(self._params[0]):
            complete_sums(
                (vector, param, spec.summed_dims(work.state.layout))
                for work, param in zip(works, self._params, strict=True)
                for spec, vector in zip(FACTORS, sums.of(work.row, work.state.layout).values(), strict=True)
            )
        for row, part in self._groups:
            torch.mul(old[part], scalars.values[row, SQUARE_DECAY].float(), out=new[part])
        new += sums.values.to(self._device)
        return Factors(new if scalars.skipped is None else torch.where(scalars.skipped != 0, old, new), self._starts)

    def commit(self, works: Sequence[Work], new: Factors, rows: Iterable[int]) -> None:
        """For the parameters that have stepped. It takes no memory."""
        old = self._tensors(works)
        parts, places = _unflatten_dense_tensors(new.values, old), [4 * row + i for row in rows for i in range(3)]
        if places:
            torch._foreach_copy_([old[place] for place in places], [parts[place] for place in places])

    def _tensors(self, works: Sequence[Work]) -> list[Tensor]:
        return [
            tensor
            for own, padding in zip((work.state.tensors for work in works), self._paddings, strict=True)
            for tensor in (own[COLUMNS.name], own[ROWS.name], own[TOTALS.name], padding)
        ]

    def _sums(self, works: Sequence[Work], scalars: Scalars, size: int) -> Factors:
        """Of this rank's shards. They are taken where each gradient is, which need not be where the step runs."""
        traits = [
            (each.device, each.dtype, each.is_contiguous() and not is_lazy(each)) for each in (w.grad for w in works)
        ]
        if traits != self._traits:
            rows: dict[tuple[Backend, torch.device], list[int]] = defaultdict(list)
            for work, (device, dtype, is_plain) in zip(works, traits, strict=True):
                if work.state.layout.size:
                    backend = self._backends.for_sums(device, dtype) if is_plain else self._backends.portable
                    rows[backend, device].append(work.row)
            self._summers = [(backend.prepare_factor_sums(), own) for (backend, _), own in rows.items()]
            self._traits = traits
        found = {
            device: torch.zeros(size, dtype=torch.float32, device=device) for device in {each[0] for each in traits}
        }
        for add_sums, own in self._summers:
            add_sums([works[row] for row in own], scalars, Factors(found[works[own[0]].grad.device], self._starts))
        sums, *others = found.values()
        for other in others:
            sums += other.to(sums.device)
        return Factors(sums, self._starts)
