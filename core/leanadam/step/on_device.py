"""A step whose counts, rates, clip factor and skip flag stay on a GPU, so that the host never waits for it.

The host can't tell whether such a step was skipped, or how often a CUDA graph has replayed it. So each parameter's
count moves to the device, and its entry reads the count back when somebody asks for it.
"""

from __future__ import annotations

import math
import operator
import weakref
from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from leanadam.backends import Backends
from leanadam.gradients import is_capturing
from leanadam.health import Skips
from leanadam.options.groups import GroupOptions, read_group
from leanadam.options.keywords import Settings
from leanadam.options.table import OPTIONS
from leanadam.placement import Placement
from leanadam.state.entry import ParamState
from leanadam.state.shown import COUNT
from leanadam.step.batch import Batch, Options
from leanadam.step.clipping import Demands, Norm
from leanadam.step.launch_plan import LaunchPlan
from leanadam.step.sums import RepeatedSums
from leanadam.tensors.shards import sum_over_shards

if TYPE_CHECKING:
    from leanadam.backends.triton import TritonBackend

Parts = Sequence[tuple[Batch, Sequence[Tensor], Sequence[ParamState]]]
"""Batches, each with its gradients and entries."""

_device_count = operator.attrgetter("device_count")


def is_device_rate(lr: object) -> bool:
    return isinstance(lr, Tensor) and not (lr.is_cpu or lr.is_meta) and lr.is_floating_point() and lr.numel() == 1


class DevicePath:
    """One optimizer's. It serves state that rests on the device, with gradients in `.grad`."""

    def __init__(self, settings: Settings, backends: Backends, placement: Placement, skips: Skips) -> None:
        self._backends, self._placement, self._skips = backends, placement, skips
        self._is_open = (settings["placement"], settings["gradients"]) == ("device", "keep")
        self._is_chosen = settings["capturable"]
        self._steps: weakref.WeakKeyDictionary[LaunchPlan, _DeviceStep] = weakref.WeakKeyDictionary()
        self._skipped: dict[torch.device, _SkippedSteps] = {}
        self._captured: list[object] = []

    def read_group(self, group: Mapping[str, Any]) -> GroupOptions:
        """A rate on an accelerator stays the tensor that it is, until `read_rates`."""
        if not (self._is_open and is_device_rate(group["lr"])):
            return read_group(group)
        options = read_group({**group, "lr": 0.0})
        options.hyperparameters.lr = group["lr"]
        return options

    def takes(self, plan: LaunchPlan, options: Options, demands: Demands) -> bool:
        """From the first step that the host would have to wait for. It then goes on, since it has the counts."""
        numbers = (*(norm for _, norm in demands), *(each.hyperparameters.lr for each in options.values()))
        self._is_chosen |= any(isinstance(each, Tensor) for each in numbers)
        if not (self._is_open and self._is_chosen) or obstacle(plan):
            return False
        # A skipped step must create no state, and creating state waits for the device in any case.
        return not plan.has_arrivals() or all(math.isfinite(each) for each in numbers)

    def run(self, plan: LaunchPlan, parts: Parts, options: Options, demands: Demands) -> None:
        if (step := self._steps.get(plan)) is None:
            step = self._steps[plan] = _DeviceStep(parts, options, self._backends)
        if step.device not in self._skipped:
            self._skipped[step.device] = _SkippedSteps(step.device, self._skips)
        limit, norm = min(limit for limit, _ in demands) if demands else math.inf, demands[-1][1] if demands else 0.0
        self._skipped[step.device].add(step.run(parts, options, limit, norm, self._placement))
        if is_capturing():
            self.keep_for_graph(self._steps.pop(plan), *(batch.hand_over() for batch, _, _ in parts))
        self.warn_of_skipped_steps()

    def keep_for_graph(self, *owners: object) -> None:
        """Of tables that a capture has used. They are filled only by a replay, so no eager step may use them.

        Nothing tells when a graph is dropped, and they last as long as the optimizer.
        """
        self._captured += owners

    def is_captured(self) -> bool:
        return bool(self._captured)

    def evict(self) -> None:
        """Leaves nothing on the device but the plans' tables."""
        if self._captured:
            raise RuntimeError(
                "This optimizer's step has been captured in a CUDA graph, whose replays would write where the state "
                "was: it can't be moved. Load its state dict into a new optimizer instead."
            )
        self.wait_for_skipped_steps()
        self._skipped.clear()

    def wait_for_skipped_steps(self) -> None:
        for device in self._skipped:
            torch.get_device_module(device).synchronize(device)
        self.warn_of_skipped_steps()

    def warn_of_skipped_steps(self) -> None:
        for each in self._skipped.values():
            each.warn()


def read_rates(options: Options) -> None:
    """For a step that the host works out."""
    for h in (each.hyperparameters for each in options.values()):
        h.lr = OPTIONS["lr"].checked(h.lr) if isinstance(h.lr, Tensor) else h.lr


def obstacle(plan: LaunchPlan) -> str | None:
    """What keeps the scalars of its batches on the host, if anything does."""
    batches: list[Batch] = [batch for (batch,) in plan.batches()]
    if len(devices := {batch.device for batch in batches}) != 1 or batches[0].device.type == "cpu":
        return f"parameters on {' and '.join(sorted(map(str, devices)))}"
    for batch in batches:
        backend: Any = batch.backend
        if not backend.takes_device_scalars:
            return f"parameters that the '{backend.name}' backend updates"
        if batch.is_subclass:
            return "a gradient that is a tensor subclass"
        if not backend.derives_scalars(batch.rule):
            return f"the '{batch.rule.name}' rule"
    return None


class _SkippedSteps:
    """Counts the steps that a device has skipped, and warns of each when the count has reached the host."""

    def __init__(self, device: torch.device, skips: Skips) -> None:
        with torch.inference_mode(False):
            self._on_device = torch.zeros(1, dtype=torch.int32, device=device)
            self._on_host = torch.zeros(1, dtype=torch.int32, device="cpu").pin_memory()
        self._skips, self._told = skips, 0

    def add(self, skipped: Tensor) -> None:
        self._on_host.copy_(self._on_device.add_(skipped), non_blocking=True)

    def warn(self) -> None:
        """It doesn't wait."""
        while self._told < int(self._on_host):
            self._told += 1
            self._skips.count_non_finite("the gradient norm is not finite, or a tensor lr is not")


class _DeviceStep:
    """For the batches of one launch plan, which have no `obstacle`."""

    def __init__(self, parts: Parts, options: Options, backends: Backends) -> None:
        self._backend = cast("TritonBackend", parts[0][0].backend)
        self.device = parts[0][0].device
        self._numbers: array[float] | None = None
        self._send_counts([entry for _, _, entries in parts for entry in entries if entry.device_count is None])
        places = list(accumulate((len(_others(each)) for each in options.values()), initial=2 + len(options)))[:-1]
        self._derivations = [
            self._backend.prepare_scalars(batch.rule, list(map(_device_count, entries)), batch.group_numbers, places)
            for batch, _, entries in parts
        ]
        self._sums = [RepeatedSums(backends, finite_only=True) for _ in parts]

    def run(self, parts: Parts, options: Options, limit: float, norm: Norm, placement: Placement) -> Tensor:
        """Returns the flag that tells whether the step was skipped."""
        numbers = self._send_numbers(options, limit, norm)
        sums = [
            None if batch.rule.least_rms is None else sum_over_shards(take(batch.params, batch.params), batch.params)
            for (batch, _, _), take in zip(parts, self._sums, strict=True)
        ]
        for (batch, grads, entries), derive, own_sums in zip(parts, self._derivations, sums, strict=True):
            scalars = derive(numbers, own_sums)
            try:
                batch.run(grads, entries, scalars, placement)
            except BaseException:
                for row, entry in enumerate(entries):
                    if entry.device_count is not None and entry.is_intact():  # or it has stepped
                        entry.device_count.copy_(scalars.counts[row])
                raise
        return cast(Tensor, scalars.skipped)

    def _send_counts(self, entries: Sequence[ParamState]) -> None:
        if entries:
            with torch.inference_mode(False):
                counts = torch.tensor([entry.counter[COUNT] for entry in entries], dtype=torch.int64, device="cpu")
                for entry, count in zip(entries, self._backend.upload(counts, self.device).unbind(), strict=True):
                    entry.device_count = count

    def _send_numbers(self, options: Options, limit: float, norm: Norm) -> Tensor:
        """Sends those that the host has, if they have changed, and copies the others in on the device."""
        first = [limit, norm, *(each.hyperparameters.lr for each in options.values())]
        numbers = array("d", [0.0 if isinstance(each, Tensor) else each for each in first])
        numbers.extend(each for own in options.values() for each in _others(own))
        if numbers != self._numbers:
            with torch.inference_mode(False):
                self._sent: Tensor = self._backend.upload(torch.frombuffer(numbers, dtype=torch.float64), self.device)
            self._numbers = numbers
        for place, each in enumerate(first):
            if isinstance(each, Tensor):
                self._sent[place].copy_(each.reshape(()))
        return self._sent


def _others(options: GroupOptions) -> list[float]:
    """The hyperparameters but `lr`, flat. Those that are no numbers, which no kernel reads, are zero."""
    values = [getattr(options.hyperparameters, key) for key in options.rule.keys if key != "lr"]
    flat = [each for value in values for each in (value if isinstance(value, tuple) else (value,))]
    return [float(each) if isinstance(each, int | float) else 0.0 for each in flat]
