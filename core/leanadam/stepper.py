"""One step, in the order that keeps refusals harmless: check everything, take the norm, allocate, update."""

from __future__ import annotations

import functools
import math
import operator
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanadam import hooks, rules
from leanadam.backends import Backend, Backends, Work
from leanadam.callers import called_by
from leanadam.norms import local_sums, root_mean_squares, total_norm
from leanadam.options import GroupOptions, read_group, refuse_misplaced
from leanadam.placement import PLACEMENTS, Need
from leanadam.roster import GradOf, Groups, Roster, with_gradients
from leanadam.settings import StepSettings
from leanadam.sharding import local
from leanadam.slots import Slot, Slots, State
from leanadam.stored import Stored
from leanadam.subclasses import plain
from leanadam.zero import ZeroWrapper


class _PendingClip(NamedTuple):
    limit: float
    norm: float
    grads: list[weakref.ref[Tensor]]
    versions: list[int]
    earlier_factor: float
    """Of the calls before this one on the same gradients, which a later call must not undo."""

    @property
    def factor(self) -> float:
        return min(self.earlier_factor, _factor(self.limit, self.norm))

    def is_of(self, grads: Sequence[Tensor]) -> bool:
        """False if a step was skipped since, or more was accumulated: the norm must then be taken again."""
        same = all(reference() is grad for reference, grad in zip(self.grads, grads, strict=False))
        return same and self.versions == _versions(grads)


def _factor(limit: float, norm: float) -> float:
    return min(limit / (norm + 1e-6), 1.0)  # as torch's clip_grad_norm_


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


class Stepper:
    """Holds all that an optimizer changes beside its state and groups, since wrappers hide its own attributes.

    This one leaves gradients where they are. Those in `gradients/` take them during the backward pass.
    """

    def __init__(self, settings: StepSettings) -> None:
        self.settings, self.zero = settings, ZeroWrapper.among_callers()
        self.backends = Backends(settings.backend, settings.placement.cpu_threads)
        self.placement = PLACEMENTS[settings.placement.placement](settings.placement)
        self.slots = Slots(self.backends, self.placement, self.zero)
        self.grad_norm: float | None = None
        self._process_group = settings.process_group or (self.zero and self.zero.process_group)
        self._grad_of: GradOf = operator.attrgetter("grad")
        self._pending_clip: _PendingClip | None = None
        self._roster: Roster | None = None

    def watch(self, groups: Groups, state: State) -> None:
        """Called whenever the parameters may have changed."""

    def begin(self, groups: Groups, state: State) -> None:
        """Called once, when the optimizer has its parameters."""
        if self.settings.placement.placement in ("cpu", "disk") and self.settings.placement.cpu_threads is None:
            _mention_one_thread()
        self.watch(groups, state)
        if self.settings.gradients == "keep":
            hooks.detach([param for group in groups for param in group["params"]])

    def clip_next_step(self, groups: Groups, max_norm: float) -> float:
        pairs = list(with_gradients(groups, self._grad_of))
        grads = [grad for _, grad in pairs]
        norm = self._norm([member.param for member, _ in pairs], grads)
        earlier = self._pending_clip.factor if self._pending_clip and self._pending_clip.is_of(grads) else 1.0
        self._pending_clip = _PendingClip(max_norm, norm, list(map(weakref.ref, grads)), _versions(grads), earlier)
        return norm

    def share_norm(self, norm: float) -> None:
        """Has the pending clip go by the norm of more gradients than this optimizer's."""
        self._pending_clip = self._pending_clip and self._pending_clip._replace(norm=norm)

    def forget_gradients(self) -> None:
        self._pending_clip = None

    def gradient_bytes(self) -> int:
        """Of host memory that is kept for gradients."""
        return 0

    def forecast_gradient_bytes(self, needs: Sequence[Need]) -> int:
        return 0

    def batches_of(self, needs: Sequence[Need]) -> list[Sequence[Need]]:
        """What the placement is given at a time."""
        return [needs]

    def forecast_buffer_bytes(self, needs: Sequence[Need]) -> Counter[str]:
        """What the placement's `buffer_bytes` will be, if its budget is not cut short by a full device."""
        sizes: Counter[str] = Counter()
        for device in {need.device for need in needs if need.device.type != "cpu"}:
            batches = self.batches_of([need for need in needs if need.device == device])
            sizes.update(self.placement.forecast_buffer_bytes(batches, self.settings.gradients != "offload"))
        return sizes

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, groups: Groups, state: State) -> None:
        refuse_capture()
        options, roster = self._read_groups(groups), self._roster
        if roster is None or not roster.is_current(groups, options, state):
            self._roster = None
            self._refuse_sums_over_partitions(options)
            roster = Roster(groups, options, state, self.slots, self._grad_of)
        params, grads, slots, group_numbers = roster.params, roster.grads(), roster.slots, roster.group_numbers

        clip = self._clip_factor(params, grads)
        if clip is None:
            warnings.warn("leanadam skipped a step: the gradient norm is not finite.", RuntimeWarning, stacklevel=2)
            return
        rms = self._rms_of_scaled(roster, options)
        if roster is not self._roster:
            roster.admit(state, self.slots)
            self._roster = roster

        @functools.cache
        def coefficients(group_number: int, step: int) -> rules.Coefficients:
            return rules.coefficients(options[group_number].hyperparameters, step, clip)

        def work_for(index: int) -> Work:
            param, slot, number = params[index], slots[index], group_numbers[index]
            stored = slot.stored(state[param], options[number].seed)
            return self._work(param, grads[index], stored, slot, coefficients(number, stored.step + 1), rms.get(index))

        for index in roster.subclassed:
            self._update_subclass(slots[index].backend, work_for(index))
        for (backend, device), batch in roster.batches.items():
            self.placement.update(backend, device, map(work_for, batch))
        for slot in slots:
            slot.counter[0] += 1
        torch.autograd.graph.increment_version(params)

    def prefetch(self, state: State) -> None:
        """Expects the next step to be like the last."""
        roster = self._roster
        if roster is None or not roster.has_entries(state):
            return
        started = set()
        for (_, device), batch in roster.batches.items():
            if device not in started:
                started.add(device)
                states = [roster.slots[i].stored(state[roster.params[i]], seed=0) for i in batch]
                self.placement.prefetch(device, states)

    def _read_groups(self, groups: Groups) -> list[GroupOptions]:
        if not self.zero:  # which copies its keywords into the groups before every step
            for group in groups:
                refuse_misplaced(group)
        return [read_group(group) for group in groups]

    @staticmethod
    def _work(
        param: Tensor, grad: Tensor, stored: Stored, slot: Slot, scalars: rules.Coefficients, rms: float | Tensor | None
    ) -> Work:
        if slot.shard.distributed:
            param, grad = local(param), local(grad, like=param)
        if isinstance(rms, float):
            return Work(param, grad, stored, rules.scaled_by_rms(scalars, rms))
        return Work(param, grad, stored, scalars, rms)

    def _refuse_sums_over_partitions(self, options: Sequence[GroupOptions]) -> None:
        """DeepSpeed swaps the parameters of an optimizer that exists already for flat partitions of the model."""
        if not called_by("deepspeed.runtime.zero", "deepspeed.runtime.bf16_optimizer"):
            return
        if any(each.hyperparameters.rule == "rms_scaled" for each in options):
            raise RuntimeError("AdamWScale needs whole tensors, and DeepSpeed's ZeRO flattens them: use FSDP2.")
        if self.settings.max_grad_norm is not None and self._process_group is None:
            raise RuntimeError("max_grad_norm would see one of DeepSpeed's partitions: use its gradient_clipping.")

    def _rms_of_scaled(self, roster: Roster, options: Sequence[GroupOptions]) -> dict[int, float | Tensor]:
        scaled = [each.hyperparameters.rule == "rms_scaled" for each in options]
        if not any(scaled):
            return {}
        indices = [index for index, number in enumerate(roster.group_numbers) if scaled[number]]
        params, slots = [roster.params[i] for i in indices], [roster.slots[i] for i in indices]
        return dict(zip(indices, self._rms(params, slots), strict=True))

    def _rms(self, params: Sequence[Tensor], slots: Sequence[Slot]) -> Sequence[float | Tensor]:
        rms = root_mean_squares(params, self.backends)
        stays = rms.dtype == torch.float32 and all(
            each.backend.reads_rms and each.device == rms.device for each in slots
        )
        return rms.unbind() if stays else rms.tolist()

    def _update_subclass(self, backend: Backend, work: Work) -> None:
        weights = plain(work.weights)
        self.placement.update(backend, weights.device, [work._replace(weights=weights, grad=plain(work.grad))])
        if weights is not work.weights and work.coefficients.moves_weights:
            work.weights.copy_(weights)

    def _norm(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> float:
        self.grad_norm = total_norm(local_sums(params, grads, self.backends, False), params, self._process_group)
        return self.grad_norm

    def _clip_factor(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> float | None:
        """What gradients are multiplied by, or `None` to skip the step."""
        pending, self._pending_clip, max_grad_norm = self._pending_clip, None, self.settings.max_grad_norm
        if pending is None and max_grad_norm is None:
            self.grad_norm = None
            return 1.0
        if pending and not pending.is_of(grads):
            pending = pending._replace(norm=self._norm(params, grads), earlier_factor=1.0)
        norm = pending.norm if pending else self._norm(params, grads)
        factor = min(pending.factor if pending else 1.0, _factor(max_grad_norm or math.inf, norm))
        return factor if math.isfinite(norm) else None


def refuse_capture() -> None:
    """Every replay would repeat one step's rate, corrections and random bits."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("leanadam's step can't be captured in a CUDA graph: call it outside the graph.")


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
