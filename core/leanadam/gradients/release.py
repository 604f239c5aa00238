"""`gradients="release"`: each parameter is updated as soon as its gradient appears (after LOMO, Lv et al., 2023).

The first backward pass is a trial. Its gradients are parked, and `step()` applies them. So a loop that does what can't
be honoured, such as unscaling or accumulating, is refused while the weights are still as they were.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanadam.backends.norms import local_sums, total_norm
from leanadam.gradients.heap import Heap
from leanadam.gradients.hooks import Hook
from leanadam.gradients.keep import Step
from leanadam.gradients.parking import Parking
from leanadam.gradients.passes import is_in_backward
from leanadam.gradients.recomputing import guard, unguard
from leanadam.gradients.released import SECOND_GRADIENT, Released, Verdicts
from leanadam.gradients.stand_in import keeper_of
from leanadam.gradients.taking import Taking
from leanadam.options.groups import GroupOptions, Member
from leanadam.options.settings import NO_CLIPPING
from leanadam.tensors.shards import local


class _Update(NamedTuple):
    member: Member
    keeper: Released
    options: Mapping[int, GroupOptions]
    parked: Callable[[], Tensor] | None = None
    """In the trial, where the update is still to come."""


class Release(Taking):
    steps_early = True

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._updates: dict[Hook, _Update] = {}
        """Since the last `step()`."""
        self._verdicts, self._heap = Verdicts(), Heap()
        self._trial: Parking | None = Parking()

    def gather(self) -> None:
        self._unguard()
        super().gather()

    def norm_of_spent(self, limit: float) -> float:
        """Trainers ask with an infinite limit, to log the norm."""
        if limit != math.inf:
            self._verdicts.has_refused = True
            raise RuntimeError(NO_CLIPPING)
        self.gather()
        updates = sorted(self._updates.values(), key=lambda each: each.member.position)  # as on every rank
        rows = [each.keeper.squares for each in updates] or [torch.zeros(0, 2, device="cpu")]
        squares = torch.cat([row.to(rows[0].dtype).to(rows[0].device) for row in rows])
        return total_norm(squares, [each.member.param for each in updates], self._step.settings["process_group"])

    def end_step(self, options: Mapping[int, GroupOptions]) -> None:
        self._forget_discarded()
        used = {number: own for each in self._updates.values() for number, own in each.options.items()}
        was_trial = any(each.parked for each in self._updates.values())
        for hook in list(self._updates):
            member, _, own_options, parked = self._updates.pop(hook)
            member.param.grad = None
            if parked:
                self._heap.will_free(local(member.param).nbytes if member.param.is_cpu else 0)
                self._step.step_one(self.optimizer, member, parked(), own_options)
        self._trial = None if was_trial else self._trial
        if any(options[number].hyperparameters != each.hyperparameters for number, each in used.items()):
            warnings.warn(
                "A hyperparameter changed between the backward pass and step(), which is too late for this step under "
                "gradients='release': change it before the backward pass.",
                RuntimeWarning,
                stacklevel=2,
            )

    def forget(self) -> None:
        self._unguard()
        for each in self._updates.values():
            each.member.param.grad = None
        self._forget_discarded()

    def evict(self) -> None:
        for each in self._updates.values():
            each.keeper.squares = each.keeper.squares.cpu()

    def _begin_pass(self) -> None:
        self._unguard()
        self._forget_discarded(or_replaced=True)

    def _end_pass(self) -> None:
        self._unguard()
        self._step.placement.claim()
        super()._end_pass()

    def _unguard(self) -> None:
        for each in self._updates.values():
            unguard(each.member.param)

    def _forget_discarded(self, or_replaced: bool = False) -> None:
        """A new backward pass may have put a gradient where one was set to `None`."""
        discarded = [
            self._updates.pop(hook)
            for hook, each in list(self._updates.items())
            if each.member.param.grad is None or (or_replaced and keeper_of(each.member.param.grad) is not each.keeper)
        ]
        if any(each.parked for each in discarded) and not self._updates:
            # A loop that never calls `step()` must not stay on trial for ever.
            self._trial, self._verdicts.has_refused = Parking() if self._verdicts.has_refused else None, False
        if updated := sum(not each.parked for each in discarded):
            warnings.warn(
                f"Gradients were discarded before step(), but gradients='release' has updated {updated} parameters "
                "with them already, which can't be taken back.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _prepare(self, trainable: Sequence[Member]) -> None:
        self._step.allocate(self.optimizer, trainable)
        if self._trial and not self._updates and not Parking.has_room_for([local(each.param) for each in trainable]):
            self._trial = None

    def _has_taken(self, hook: Hook, param: Tensor) -> bool:
        return param.grad is None or (hook in self._updates and keeper_of(param.grad) is self._updates[hook].keeper)

    def _take(self, hook: Hook, member: Member, grad: Tensor) -> None:
        if hook in self._updates:
            self._verdicts.has_refused = True
            raise RuntimeError(f"{member.label} {SECOND_GRADIENT}")
        param, part = member.param, local(grad)
        options = self._step.read_groups(self.optimizer, [member.group_number])
        squares = local_sums([part], [part], self._step.backends, finite_only=False)
        keeper = Released(part, squares, member.label, self._verdicts)
        parked = self._trial.park(part) if self._trial and is_in_backward() else None
        # The gradient goes first, so that whatever interrupts the update, nothing can take it again.
        param.grad = keeper.standing_in_for(grad)
        self._updates[hook] = _Update(member, keeper, options, parked)
        if not parked:
            self._step.step_one(self.optimizer, member, part, options)
        self._heap.will_free(part.nbytes if part.is_cpu else 0)
        if is_in_backward():
            guard(param)
