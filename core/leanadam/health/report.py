"""The report behind `optimizer.health()`, and its advice."""

from __future__ import annotations

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from leanadam.formats.coding import PARAMETER_DTYPES
from leanadam.health.masks import advise_on_masks
from leanadam.health.monitor import Monitor
from leanadam.health.sample import SMALLEST_TENSOR
from leanadam.health.skips import Skips
from leanadam.health.twins import HISTORY, Kind, Sums
from leanadam.options.groups import Groups, members
from leanadam.state.entry import ParamState
from leanadam.state.source import Source
from leanadam.state.table import State, StateTable
from leanadam.tensors.layout import TILE
from leanadam.tensors.ranges import read_range
from leanadam.tensors.shards import local
from leanadam.tensors.subclasses import plain
from leanadam.weights import NEAREST, STOCHASTIC

# Past these, the report advises.
_MOST_SKIPPED, _MOST_BIAS, _MOST_ERROR, _MOST_NOISE, _MOST_LOST = 0.01, 0.05, 0.6, 1.0, 0.1
_SCALERS_SEARCH = 16  # the steps that it may skip while it halves its first scale
_STEPS_FOR_ADVICE = 10


@dataclass(frozen=True)
class HealthReport:
    """How a run is going on this rank. A figure that the monitor doesn't have is `None`."""

    skipped_steps: int
    """The steps skipped so far, for a gradient norm or a learning rate that was not finite, or by a GradScaler."""
    non_finite_weights: int
    """The elements of trainable parameters that are NaN or infinite now."""
    monitored_steps: int | None = None
    """The steps since the state was created, loaded or edited. `None` without `monitor=True`."""
    step_error: float | None = None
    """How far an update is from the one that fp32 state would give, as a fraction of that update's length."""
    step_gain: float | None = None
    """How far the updates go in the direction of fp32 state's, as a fraction of those. 1 means no bias."""
    weight_noise: float | None = None
    """The rounding error of the 16-bit weights, divided by the distance that the updates should have moved them."""
    advice: tuple[str, ...] = ()
    """Sentences that name each fault and its remedy. Empty if nothing is wrong."""
    why_missing: str = ""
    """The reason, if the monitor's figures are `None`."""

    def metrics(self) -> dict[str, float]:
        """Returns the figures that are not `None`, by name, for a logger."""
        names = ("skipped_steps", "non_finite_weights", "step_error", "step_gain", "weight_noise")
        return {name: float(value) for name in names if (value := getattr(self, name)) is not None}

    def __str__(self) -> str:
        lines = [f"Skipped steps: {self.skipped_steps:,}. Weights that are not finite: {self.non_finite_weights:,}."]
        if self.step_error is None or self.monitored_steps is None:
            lines.append(f"No step error, gain or weight noise: {self.why_missing}.")
        else:
            lines += [
                f"Against fp32, on a sample that has been followed for {self.monitored_steps:,} steps:",
                f"  step error {self.step_error:.3f} and gain {self.step_gain:.3f}, "
                f"over the last {min(self.monitored_steps, HISTORY)}",
            ]
        if self.weight_noise is not None:
            lines.append(f"  weight noise {self.weight_noise:.3f} of the movement")
        return "\n".join(lines + [textwrap.fill(each, 120, break_on_hyphens=False) for each in self.advice])


def health_report(
    groups: Groups, state: State, table: StateTable, skips: Skips, monitor: Monitor | None
) -> HealthReport:
    """It waits for the device, and never for another rank."""
    trainable = [member.param for member in members(groups) if member.param.requires_grad]
    stepped = [param for param, entry in state.items() if isinstance(param, Tensor) and entry]
    counts = skips.non_finite + skips.by_scaler, _count_non_finite(dict.fromkeys(trainable + stepped))
    advice = (*_advise_on_counts(skips, counts[1]), *advise_on_masks(_factored_state(groups, state, table)))
    if monitor is None:
        return HealthReport(*counts, advice=advice, why_missing="they need monitor=True")
    sums = monitor.sums()
    steps = max((each.steps for each in sums.values()), default=0)
    history = sum((each.history for each in sums.values()), torch.zeros(HISTORY, 3, dtype=torch.float64, device="cpu"))
    error, along, exact = history[history[:, 2] > 0].unbind(1)
    # A first step starts from the same moments as fp32's, so it has no error in any format.
    if steps < 2 or not len(exact):
        lack = f"they need two steps that move a tensor of {SMALLEST_TENSOR:,} elements or more, and not in fp64"
        return HealthReport(*counts, steps, advice=advice, why_missing=monitor.obstacle or lack)
    step_error, gain = float((error / exact).sqrt().mean()), 1 + float(along.sum() / exact.sum())
    noise, _, movement = sum(each.weights for each in sums.values()).tolist()  # type: ignore[union-attr]
    is_rounded = any(kind.dtype.itemsize == 2 for kind in sums)
    weight_noise = math.sqrt(noise / movement) if movement else None if is_rounded else 0.0
    if steps >= _STEPS_FOR_ADVICE:
        advice += (*_advise_on_state(sums, step_error, gain), *_advise_on_weights(sums))
    return HealthReport(*counts, steps, step_error, gain, weight_noise, advice)


def _factored_state(groups: Groups, state: State, table: StateTable) -> dict[str, Source]:
    return {
        member.label: table.read(member, entry)
        for member in members(groups)
        if isinstance(entry := state.get(member.param), ParamState)
        and entry.stored
        and entry.stored.coding.is_factored
        and entry.is_intact()
    }


def _count_non_finite(params: Iterable[Tensor]) -> int:
    """One pass with no scratch finds the tensors that have any."""
    extremes: dict[torch.device, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for param in params:
        is_readable = param.dtype in PARAMETER_DTYPES and param.layout is torch.strided and not param.is_meta
        if is_readable and (part := local(param)).numel():
            extremes[part.device].append((part, sum(each * 0 for each in plain(part).aminmax()).float()))  # type: ignore[union-attr]
    count = 0
    for own in extremes.values():
        for (part, _), zero in zip(own, torch.stack([zero for _, zero in own]).tolist(), strict=True):
            values, starts = plain(part) if zero else part, range(0, part.numel() if zero else 0, 4 * TILE)
            pieces = (read_range(values, start, min(start + 4 * TILE, part.numel())) for start in starts)
            count += int(sum((piece * 0).isnan().sum() for piece in pieces))
    return count


def _advise_on_counts(skips: Skips, non_finite: int) -> Iterator[str]:
    if non_finite:
        yield (
            f"{non_finite:,} weights are NaN or infinite, and no step will mend them. Go back to a checkpoint. With "
            "max_grad_norm, even math.inf, a step whose gradients are not finite is skipped."
        )
    if skips.non_finite > max(_MOST_SKIPPED * skips.calls, 1):
        yield (
            f"{skips.non_finite:,} steps were skipped, because their gradient norm or their rate was not finite. Look "
            "for a loss that is NaN or overflows, and try a lower rate, or bf16 in place of fp16."
        )
    if skips.by_scaler > _MOST_SKIPPED * skips.calls + _SCALERS_SEARCH:
        yield (
            f"The GradScaler skipped {skips.by_scaler:,} steps, which is more than it needs to find its scale. The "
            "gradients overflow at any scale: look for a loss that is NaN, and try bf16 in place of fp16."
        )


def _advise_on_state(sums: Mapping[Kind, Sums], error: float, gain: float) -> Iterator[str]:
    name = max(sums, key=lambda kind: float(sums[kind].history[:, 0].sum())).coding.format.name
    wider = "int8" if name in ("int4", "fp8") else "bf16" if name == "int8" else "fp32"
    if abs(gain - 1) > _MOST_BIAS:
        yield (
            f"With state='{name}', steps go {gain:.2f} times as far as with fp32 state, which acts like another "
            f"learning rate. Use state='{wider}'."
        )
    elif error > _MOST_ERROR:
        yield f"With state='{name}', each step is off by {error:.0%} of its length. Use state='{wider}'."


def _advise_on_weights(sums: Mapping[Kind, Sums]) -> Iterator[str]:
    for mode, dtype in dict.fromkeys((kind.coding.weights, kind.dtype) for kind in sums):
        own = (each.weights for kind, each in sums.items() if (kind.coding.weights, kind.dtype) == (mode, dtype))
        noise, along, movement = torch.stack(list(own)).sum(0).tolist()
        if not movement:
            continue
        cure = (
            "residual', which takes one more byte" if dtype is torch.bfloat16 else "kahan', which takes two more bytes"
        )
        cure = f"Use weights='{cure} a parameter."
        if mode is NEAREST and -along > _MOST_LOST * movement:
            yield (
                f"Rounding to nearest has lost {-along / movement:.0%} of the updates, which are too small for 16-bit "
                f"weights at this rate. {cure}"
            )
        elif noise > _MOST_NOISE**2 * movement:
            is_bare = mode in (NEAREST, STOCHASTIC)
            remedy = cure if is_bare else "Use weights='exact' with bf16 weights, or fp32 weights."
            yield (
                f"With weights='{mode.name}', rounding noise is {math.sqrt(noise / movement):.1f} times the weights' "
                f"movement: the updates are too small for 16-bit weights at this rate. {remedy}"
            )
