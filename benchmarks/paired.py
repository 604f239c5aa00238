"""Training runs compared in pairs: each contender against fp32 AdamW from the same seed, on the same batches."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import Any

import torch

REFERENCE = "fp32 AdamW"


def warm_up_and_decay(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LambdaLR:
    steps = max(steps, 1)
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(20 * (step + 1) / steps, 1 - step / steps))


def rows_of(losses: Mapping[str, list[float]]) -> list[dict[str, Any]]:
    rows = []
    for name, own in losses.items():
        excess = [loss - reference for loss, reference in zip(own, losses[REFERENCE], strict=True)]
        rows.append(
            {
                "optimizer": name,
                "loss": statistics.mean(own),
                "deviation": _deviation(own),
                "excess": statistics.mean(excess),
                "standard error": _deviation(excess) / len(own) ** 0.5,
                "excess by seed": excess,
            }
        )
    return rows


def excess_of(row: dict[str, Any]) -> str:
    return f"{row['excess']:+.4f} ± {row['standard error']:.4f}"


def _deviation(values: list[float]) -> float:
    """`statistics.stdev` would raise on the loss of a run that diverged."""
    return float(torch.tensor(values, dtype=torch.float64).std())
