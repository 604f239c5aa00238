"""Parameters that share a rule, a backend and a device, and their part of a step."""

from __future__ import annotations

import functools
import itertools
import operator
from array import array
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from leanadam.backends import Backend, Backends, Scalars, Work
from leanadam.backends.norms import root_mean_squares
from leanadam.options.groups import GroupOptions
from leanadam.placement import Placement, Updater
from leanadam.rules import Rule
from leanadam.rules.base import MOVES_WEIGHTS, STEP_SIZE
from leanadam.rules.transform import TransformedRule
from leanadam.state.entry import ParamState
from leanadam.state.shown import COUNT
from leanadam.step.reduce import Reduction
from leanadam.step.transform import Chunk, TransformUpdater
from leanadam.tensors.shards import local
from leanadam.tensors.subclasses import plain

Options = Mapping[int, GroupOptions]
"""By group number."""

_stored = operator.attrgetter("stored")
_make_work = functools.partial(tuple.__new__, Work)  # `Work._make`, with no Python in it


class Batch:
    """A parameter's place in it is its row of the scalars. A tensor subclass has a batch to itself."""

    def __init__(
        self,
        rule: Rule,
        backend: Backend,
        device: torch.device,
        is_distributed: bool,
        is_subclass: bool,
        backends: Backends,
    ) -> None:
        self.rule, self.backend, self.device = rule, backend, device
        self._is_distributed, self.is_subclass = is_distributed, is_subclass
        self._updater: Updater | TransformUpdater | None = None
        self._reduction: Reduction | None = None
        self._backends = backends
        self.params: list[Tensor] = []
        self.group_numbers: list[int] = []
        self.chunks: list[Chunk] = []
        """If its rule has a transform."""
        self.before_update: Callable[[Sequence[Work], Scalars], None] | None = None
        """The monitor's."""

    def hand_over(self) -> object:
        """Returns the launch that the last step used, and never touches it again."""
        used, self._updater, self._reduction = (self._updater, self._reduction), None, None
        return used

    def scalars(self, entries: Sequence[ParamState], options: Options, clips: Sequence[float]) -> Scalars:
        @functools.cache
        def row(group_number: int, count: int, clip: float) -> array[float]:
            return array("d", self.rule.scalars(options[group_number].hyperparameters, count + 1, clip))

        counts = array("q", [entry.counter[COUNT] for entry in entries])
        rows = bytearray().join(map(row, self.group_numbers, counts, clips))
        values = torch.frombuffer(rows, dtype=torch.float64).view(len(entries), -1)
        if self.rule.least_rms is not None:
            rms = root_mean_squares(self.params, self._backends)
            if self.backend.takes_device_scalars and rms.device == self.device:
                values = values.to(rms.device, non_blocking=True)
            values[:, STEP_SIZE] *= rms.to(values.device).double().clamp(min=self.rule.least_rms)
        return Scalars(values, torch.frombuffer(counts, dtype=torch.int64))

    def run(
        self, grads: Sequence[Tensor], entries: Sequence[ParamState], scalars: Scalars, placement: Placement
    ) -> None:
        """Whatever is raised, each parameter has then taken the whole step, or none of it."""
        weights = originals = self.params
        if self._is_distributed:
            weights = originals = list(map(local, self.params))
            grads = list(map(local, grads, self.params))
        if self.is_subclass:
            weights, grads = list(map(plain, weights)), list(map(plain, grads))
        works = list(
            map(_make_work, zip(weights, grads, map(_stored, entries), itertools.count(), itertools.repeat(None)))
        )
        if works[0].state.coding.is_factored:
            if self.device.type != "cpu" and any(grad.is_cpu for grad in grads):
                placement.claim()  # the host is about to read offloaded gradients, which may still be on their way
            self._reduction = self._reduction or Reduction(self.params, self.group_numbers, works, self._backends)
            scalars.take_factors(self._reduction.new_factors(works, scalars))
        if self.before_update:
            self.before_update(works, scalars)
        stepped: Sequence[ParamState] = ()
        rows: list[int] = []
        try:
            self._hand_to_placement(works, scalars, placement, rows)
            stepped = entries
        except BaseException:
            stepped = [entries[row] for row in rows]
            for entry in stepped:
                entry.mark_edited()  # the host may have left some of its tensors there
            raise
        finally:
            if self._reduction and scalars.factors:
                self._reduction.commit(works, scalars.factors, range(len(works)) if stepped is entries else rows)
            ParamState.count_step(stepped)
            if stepped and weights[0] is not originals[0] and scalars.values[0, MOVES_WEIGHTS]:
                originals[0].copy_(weights[0])
            torch.autograd.graph.increment_version(self.params)

    def _hand_to_placement(
        self, works: Sequence[Work], scalars: Scalars, placement: Placement, stepped: list[int]
    ) -> None:
        """If it raises, it has added the rows that have stepped to `stepped`."""
        if self._updater is None and isinstance(self.rule, TransformedRule):
            self._updater = TransformUpdater(self.rule, self.backend, self.chunks)
        updater = self._updater = self._updater or Updater(self.rule, self.backend)
        if isinstance(updater, TransformUpdater):
            updater.update(works, scalars, self.device, placement, stepped)
        else:
            placement.step(updater, scalars, self.device, works, stepped)
