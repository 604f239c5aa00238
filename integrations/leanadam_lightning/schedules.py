"""Warm-up, and what the learning rate does after it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

ScheduleName = Literal["constant", "linear", "cosine"]


def rate_factor(
    schedule: str, warmup_steps: int, warmup_ratio: float, total_steps: Callable[[], Any]
) -> Callable[[int], float] | None:
    """The factor for `LambdaLR`, or `None` if it is always 1. `total_steps` is called only if it matters."""
    schedule = str(schedule).strip().lower()
    if schedule not in ("constant", "linear", "cosine"):
        raise ValueError(f"Invalid schedule: {schedule!r}. Choose from: constant, linear, cosine.")
    if not isinstance(warmup_steps, int) or warmup_steps < 0:
        raise ValueError(
            f"Invalid warmup_steps: {warmup_steps!r}. Give a count, or a share of the run as warmup_ratio."
        )
    if not isinstance(warmup_ratio, int | float) or not 0 <= warmup_ratio <= 1:
        raise ValueError(f"Invalid warmup_ratio: {warmup_ratio!r}. It must be a number from 0 to 1.")
    if warmup_steps and warmup_ratio:
        raise ValueError("Give warmup_steps or warmup_ratio, not both.")
    if schedule == "constant" and not warmup_ratio:
        return functools.partial(_factor, schedule, warmup_steps, 0) if warmup_steps else None
    total = total_steps()
    if not isinstance(total, int | float) or not 0 <= total < math.inf:
        raise ValueError(
            "The schedule needs to know how long the run is: give the Trainer max_steps, or max_epochs and data "
            "with a length. For a submodule, or under Fabric, pass total_steps."
        )
    return functools.partial(_factor, schedule, warmup_steps or math.ceil(round(warmup_ratio * total, 6)), int(total))


def _factor(schedule: str, warmup: int, total: int, step: int) -> float:
    if step < warmup:
        return (step + 1) / warmup
    if schedule == "constant":
        return 1.0
    done = min((step - warmup) / max(total - warmup, 1), 1)
    return 1 - done if schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
