"""`gradients="release"`: each parameter is updated as soon as its gradient appears (after LOMO, Lv et al., 2023)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from leanadam import rules
from leanadam.gradients.taking import TakingStepper
from leanadam.norms import local_sums, total_norm
from leanadam.placement import Need
from leanadam.roster import Groups
from leanadam.settings import NO_CLIPPING, StepSettings
from leanadam.sharding import local
from leanadam.slots import Intake, Member, Slot, State
from leanadam.subclasses import is_subclass


class ReleasingStepper(TakingStepper):
    def __init__(self, settings: StepSettings) -> None:
        super().__init__(settings)
        self._squares: dict[Tensor, Tensor] = {}
        """The sums behind the norm, of the parameters that have been updated since the last `step`."""
        self._used: dict[int, rules.Hyperparameters] = {}

    def taken(self) -> Collection[Tensor]:
        return self._squares

    def clip_next_step(self, groups: Groups, max_norm: float) -> float:
        """Trainers ask with an infinite limit, to log the norm."""
        if max_norm != math.inf:
            raise RuntimeError(NO_CLIPPING)
        self.watch(groups, self._state)
        self.take_the_rest()
        params = [param for param in self._members if param in self._squares]  # in the same order on every rank
        sums = torch.cat([torch.zeros(0, 2, device="cpu"), *(self._squares[param].cpu() for param in params)])
        self.grad_norm = total_norm(sums, params, self._process_group)
        return self.grad_norm

    def step(self, groups: Groups, state: State) -> None:
        options = self._read_groups(groups)
        self.watch(groups, state)
        self.take_the_rest()
        used, self._used = self._used, {}
        self._squares.clear()
        if any(options[number].hyperparameters != each for number, each in used.items()):
            warnings.warn(
                "A hyperparameter changed between the backward pass and step(), which is too late for this step under "
                "gradients='release': change it before the backward pass.",
                RuntimeWarning,
                stacklevel=2,
            )

    def forget_taken(self, params: Sequence[Tensor]) -> None:
        for param in params:
            del self._squares[param]
        if params:
            warnings.warn(
                f"Gradients were discarded before step(), but gradients='release' has updated {len(params)} parameters "
                "with them already, which can't be taken back.",
                RuntimeWarning,
                stacklevel=2,
            )

    def batches_of(self, needs: Sequence[Need]) -> list[Sequence[Need]]:
        return [[need] for need in needs]

    def _prepare(self, trainable: Sequence[Member]) -> None:
        self._slots_of(trainable)

    def _take(self, member: Member, grad: Tensor) -> None:
        param = member.param
        if param in self._squares:
            raise RuntimeError(
                f"{member.label} got a second gradient before step(), and gradients='release' can't accumulate: use "
                "'offload'. Reentrant checkpointing does this to shared weights: pass it use_reentrant=False."
            )
        (slot,) = self._slots_of([member])
        squares = local_sums([param], [grad], self.backends, finite_only=False)
        rms = self._rms([param], [slot])[0] if member.options.hyperparameters.rule == "rms_scaled" else None
        scalars = rules.coefficients(member.options.hyperparameters, slot.counter[0] + 1, clip=1.0)
        work = self._work(param, grad, slot.stored(self._state[param], member.options.seed), slot, scalars, rms)
        if slot.subclass or is_subclass(local(grad)):
            self._update_subclass(slot.backend, work)
        else:
            self.placement.update(slot.backend, slot.device, [work])
        slot.counter[0] += 1
        torch.autograd.graph.increment_version(param)
        self._squares[param], self._used[member.group_number] = squares, member.options.hyperparameters

    def _slots_of(self, among: Sequence[Member]) -> list[Slot]:
        found = [(member, self.slots.find(member, self._state.get(member.param))) for member in among]
        if arrivals := [(member, each) for member, each in found if isinstance(each, Intake)]:
            self.slots.admit(arrivals, self._state)
        return [each.slot if isinstance(each, Intake) else each for _, each in found]
