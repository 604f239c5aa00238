"""One step, in the order that keeps refusals harmless: check everything, take the norm, allocate, update."""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # `torch.compiler.disable` would import the compiler, for seconds

from leanadam.backends import Backends
from leanadam.gradients import SOURCES, GradOf, is_capturing, refuse_gradient
from leanadam.health import Monitor, Skips
from leanadam.options.groups import Groups, Member, completed, members, refuse_misplaced
from leanadam.options.keywords import Settings
from leanadam.placement import PLACEMENTS
from leanadam.state.callers import ZeroWrapper
from leanadam.state.entry import ParamState
from leanadam.state.moving import move_state
from leanadam.state.table import ReadSaved, State, StateTable
from leanadam.step import capture
from leanadam.step.announcement import Announcement
from leanadam.step.batch import Options
from leanadam.step.clipping import Clipping, Demands, clip_factor
from leanadam.step.flat_shards import ranks_for_norm, refuse_under_fsdp1
from leanadam.step.launch_plan import LaunchPlan
from leanadam.step.on_device import DevicePath, read_rates
from leanadam.step.partitions import refuse_under_deepspeed
from leanadam.step.signals import signals_deferred

_Planned = tuple[LaunchPlan, list[Tensor], list[ParamState] | None]
"""With its parameters' gradients and entries. A new plan has no entries until it is admitted."""


class _Participants(NamedTuple):
    """Those that one update is for."""

    only: Tensor | None
    """The one parameter that `gradients="release"` is stepping, or `None` for all."""
    signature: object
    """It changes when other parameters take part, or gradients of other types."""
    members: Iterable[Member]
    grad_of: GradOf


class Stepper:
    """Holds all that an optimizer changes beside its state and groups, since wrappers hide its own attributes."""

    def __init__(self, settings: Settings, read_saved: ReadSaved, zero: ZeroWrapper | None = None) -> None:
        self.settings, self.zero = settings, zero
        self.placement = PLACEMENTS[settings["placement"]](settings)
        self.backends = Backends(settings["backend"], settings["cpu_threads"], self.placement.scratch_budget)
        self.table = StateTable(self.placement, read_saved, zero)
        process_group = settings["process_group"] or (zero and zero.process_group)
        self.gradients = SOURCES[settings["gradients"]](weakref.proxy(self))
        self.clipping = Clipping(settings["max_grad_norm"], process_group, self.backends, self.gradients)
        self._plans: dict[Tensor | None, tuple[object, LaunchPlan]] = {}
        """By their participants' `only`, and each with their `signature`."""
        self.skips = Skips()
        self.monitor = Monitor(self.backends, self.placement) if settings["monitor"] else None
        self._device_path = DevicePath(settings, self.backends, self.placement, self.skips)
        self._announcement = Announcement(settings, self.table.partitions)
        self._knows_ranks = False
        """Those that the gradient norm is taken over."""
        self._must_move = False
        """Whether state may be elsewhere than a step needs it."""

    def begin(self, optimizer: torch.optim.Optimizer) -> None:
        """Called once, when the optimizer has its parameters."""
        if self.settings["placement"] in ("cpu", "disk") and self.settings["cpu_threads"] is None:
            _mention_one_thread()
        self._meet_fsdp1(optimizer.param_groups, clips=False)
        self._announcement.begin(optimizer)

    def add_group(self, optimizer: torch.optim.Optimizer, number: int) -> None:
        self.gradients.add_group(optimizer, number)  # first, since its hooks replace the parameters' `__dict__`
        self.table.partitions.watch(optimizer.param_groups[number]["params"])

    @_disable_dynamo
    def step(self, optimizer: torch.optim.Optimizer) -> None:
        self.skips.count_call()
        if is_capturing():
            capture.refuse_groups(optimizer.param_groups, self.settings)
        groups, grad_of = optimizer.param_groups, self.gradients.grad_of
        options = self.read_groups(optimizer, range(len(groups)))
        if not self._plans:
            self._meet_fsdp1(groups, clips=self.clipping.is_wanted)
        if self.settings["gradients"] != "keep" or self.clipping.is_wanted:  # neither waits for a new plan
            self._meet_deepspeed(members(groups), options)
        self.gradients.gather()
        self.review(optimizer, after_backward=True)
        if not self.gradients.steps_early:
            signature = [
                (list(map(id, group["params"])), list(map(type, map(grad_of, group["params"])))) for group in groups
            ]
            everyone = _Participants(None, signature, members(groups), grad_of)
            self._plan_and_run(everyone, options, optimizer.state, self.clipping.demands)
        self.gradients.end_step(options)
        self.placement.end_step()
        if self.monitor:
            self.monitor.end_step()
        self._announcement.after_step(optimizer, options)

    def step_one(self, optimizer: torch.optim.Optimizer, member: Member, grad: Tensor, options: Options) -> None:
        """Updates one parameter, unclipped."""
        if self._must_move:
            self.reload_states(optimizer)
        one = _Participants(member.param, (member.position, type(grad)), [member], lambda _: grad)
        self._plan_and_run(one, options, optimizer.state, lambda *_: [])

    @signals_deferred()
    def _plan_and_run(
        self,
        who: _Participants,
        options: Options,
        state: State,
        demands_of: Callable[[Sequence[Tensor], Sequence[Tensor]], Demands],
    ) -> None:
        captures = is_capturing()
        plan, grads, entries = self._kept_plan(who, options, state) or self._new_plan(who, options, state)
        if captures:
            takes_sums = self.clipping.is_wanted or any(each.rule.least_rms for each in options.values())
            capture.refuse_tensors(plan.params, grads, takes_sums, self.clipping.process_group)

        demands = demands_of(plan.params, grads)
        if not (on_device := self._device_path.takes(plan, options, demands)):
            read_rates(options)
            if (clip := clip_factor(demands)) is None:
                self.skips.count_non_finite("the gradient norm is not finite")
                return

        if entries is None:
            entries = plan.admit(state, self.table)
            self._plans[who.only] = who.signature, plan
            for entry in () if on_device else entries:
                entry.recall_count()

        parts = list(plan.batches(grads, entries))
        with self.monitor.watching(parts, state) if self.monitor else contextlib.nullcontext():
            if on_device:
                self._device_path.run(plan, parts, options, demands)
                if captures:
                    self._device_path.keep_for_graph(self.clipping.take.hand_over())
            else:
                assert clip is not None
                self._run_with_host_scalars(plan, parts, entries, options, clip)

    def _kept_plan(self, who: _Participants, options: Options, state: State) -> _Planned | None:
        """The last step's, if nothing that it checked has changed."""
        signature, plan = self._plans.get(who.only, (None, None))
        if plan is None or signature != who.signature:
            return None
        grads = list(map(who.grad_of, plan.params))
        entries = plan.current_entries(state) if plan.fits(options, grads) else None
        return None if entries is None else (plan, grads, entries)

    def _new_plan(self, who: _Participants, options: Options, state: State) -> _Planned:
        if is_capturing():
            capture.refuse_cold_start()
        self._plans.pop(who.only, None)
        plan = self._check(among := list(who.members), who.grad_of, options, state)
        grads = list(map(who.grad_of, plan.params))
        if who.only is None:
            self.table.keep_only({member.param for member in among})
        return plan, grads, None

    def _check(self, among: Sequence[Member], grad_of: GradOf, options: Options, state: State) -> LaunchPlan:
        self._meet_deepspeed(among, options)
        plan = LaunchPlan(among, grad_of, options, state, self.table, self.backends, self.placement)
        if self.gradients.steps_early and any(chunk.is_shared for (batch,) in plan.batches() for chunk in batch.chunks):
            raise RuntimeError(
                "gradients='release' steps one parameter at a time, and this rule has the ranks that a matrix is "
                "sharded over work on several together: use gradients='offload' or 'keep'."
            )
        if self.settings["capturable"]:
            capture.refuse_plan(plan, self.settings)
        return plan

    def _run_with_host_scalars(
        self, plan: LaunchPlan, parts: Sequence[Any], entries: Sequence[ParamState], options: Options, clip: float
    ) -> None:
        """All scalars come before any update, since working them out can fail."""
        scales = self.gradients.scales(plan.params)
        clips = [clip * scale for scale in scales] if scales else [clip] * len(entries)
        scalars = [batch.scalars(own, options, each) for batch, own, each in plan.batches(entries, clips)]
        for (batch, own_grads, own_entries), own_scalars in zip(parts, scalars, strict=True):
            batch.run(own_grads, own_entries, own_scalars, self.placement)

    def allocate(self, optimizer: torch.optim.Optimizer, among: Sequence[Member]) -> None:
        """Checks and allocates for all of these at once, ahead of `step_one`."""
        options, self._plans = self.read_groups(optimizer, range(len(optimizer.param_groups))), {}
        # Each parameter stands in for its gradient, which is still to come.
        self._check(among, lambda param: param, options, optimizer.state).admit(optimizer.state, self.table)
        self.table.keep_only({member.param for member in members(optimizer.param_groups)})

    def clip_next_step(self, optimizer: torch.optim.Optimizer, limit: float) -> Tensor:
        if not self._knows_ranks:
            self._meet_fsdp1(optimizer.param_groups, clips=True)
        if self.gradients.steps_early:
            self.clipping.norm = self.gradients.norm_of_spent(limit)
            return torch.tensor(self.clipping.norm)
        self.gradients.gather()
        among = [
            member for member in members(optimizer.param_groups) if self.gradients.grad_of(member.param) is not None
        ]
        params = [member.param for member in among]
        grads = list(map(self.gradients.grad_of, params))
        for member, grad in zip(among, grads, strict=True):
            refuse_gradient(member, grad)
        if captures := is_capturing():
            capture.refuse_groups([], self.settings)
            capture.refuse_tensors(params, grads, True, self.clipping.process_group)
        norm = self.clipping.ask(params, grads, limit)
        result = norm.float() if isinstance(norm, Tensor) else torch.tensor(norm)
        if captures:
            self._device_path.keep_for_graph(self.clipping.take.hand_over(), result)
        return result

    def read_norm(self) -> float | None:
        norm = None if self.clipping.norm is None else float(self.clipping.norm)
        self._device_path.warn_of_skipped_steps()
        return norm

    @_disable_dynamo
    def expect_scaled_step(self, groups: Groups) -> None:
        grads = (param.grad for group in groups for param in group["params"])
        self.skips.expect_step(next((grad for grad in grads if grad is not None), None))

    def count_skips(self) -> Skips:
        """It waits for a device that counts them."""
        self._device_path.wait_for_skipped_steps()
        return self.skips

    def review(self, optimizer: torch.optim.Optimizer, after_backward: bool) -> None:
        """Moves state if the placement has changed its mind, and before a step if it has been offloaded."""
        if after_backward and self._must_move:
            self.reload_states(optimizer)
        if self.placement.review((member.param for member in members(optimizer.param_groups)), after_backward):
            self.reload_states(optimizer)

    def offload_states(self, optimizer: torch.optim.Optimizer) -> None:
        self._move(optimizer, is_parked=True)
        self.gradients.evict()
        self.clipping.evict()
        if self.monitor:
            self.monitor.evict()
        self.placement.evict()
        self.placement.release_cached_memory()

    def reload_states(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._device_path.is_captured():  # or else its state can't have been offloaded, and must not move
            self._move(optimizer, is_parked=False)
        self._must_move = False

    def read_groups(self, optimizer: torch.optim.Optimizer, numbers: Iterable[int]) -> Options:
        groups = {number: completed(optimizer.param_groups[number], optimizer.defaults) for number in numbers}
        for group in () if self.zero else groups.values():  # a wrapper copies its keywords into them before every step
            refuse_misplaced(group)
        return {number: self._device_path.read_group(group) for number, group in groups.items()}

    @torch.no_grad()
    @signals_deferred()
    def _move(self, optimizer: torch.optim.Optimizer, is_parked: bool) -> None:
        options = self.read_groups(optimizer, range(len(optimizer.param_groups)))
        self._device_path.evict()
        self._plans, self._must_move = {}, True  # plans hold the backends' tables
        self.placement.park(is_parked)
        self.table.keep_only({member.param for member in members(optimizer.param_groups)})
        move_state(members(optimizer.param_groups), options, optimizer.state, self.table)

    def _meet_fsdp1(self, groups: Groups, clips: bool) -> None:
        """A trainer may wrap the model after it has built the optimizer, so this is done again at the first step."""
        refuse_under_fsdp1(groups, self.settings)
        if clips and not self._knows_ranks:
            self.clipping.use_ranks(ranks_for_norm(groups, self.clipping.process_group))
            self._knows_ranks = True

    def _meet_deepspeed(self, among: Iterable[Member], options: Options) -> None:
        params = (member.param for member in among)
        refuse_under_deepspeed(params, options, self.settings, self.table, self.clipping.is_wanted)


def _mention_one_thread() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if os.environ.get("OMP_NUM_THREADS", "").strip() == "1" and torch.get_num_threads() == 1 < cores:
        share = max(cores // int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1)
        warnings.warn(
            "leanadam's CPU step will have one thread, because OMP_NUM_THREADS=1, as launchers set it. "
            f"Pass cpu_threads={share} to give it this process's share of the {cores} cores.",
            RuntimeWarning,
            stacklevel=2,
        )
