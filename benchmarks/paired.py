"""Training runs compared in pairs: each contender against fp32 AdamW from the same seed, on the same batches."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

REFERENCE = "fp32 AdamW"

Builder = Callable[..., torch.optim.Optimizer]
"""From a model and AdamW's keywords."""


def parse_arguments(description: str | None, seeds: int, steps: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("wikitext", type=Path, help="a folder with WikiText-2's valid.txt, to train on, and test.txt")
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--steps", type=int, default=steps)
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("a spread takes at least 2 seeds")
    args.keep = (args.seeds, args.steps) == (seeds, steps)
    return args


def warm_up_and_decay(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LambdaLR:
    steps = max(steps, 1)
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(20 * (step + 1) / steps, 1 - step / steps))


def on_parameters(factory: Callable[..., torch.optim.Optimizer]) -> Builder:
    return lambda model, **options: factory(model.parameters(), **options)


def compare(
    factories: Mapping[str, Any], seeds: int, held_out_loss: Callable[[Builder, int], float]
) -> list[dict[str, Any]]:
    """`factories` start with the reference."""
    losses: dict[str, list[float]] = {name: [] for name in factories}
    for seed in range(seeds):
        for name, own in losses.items():
            own.append(held_out_loss(on_parameters(factories[name]), seed))
            print(f"seed {seed}, {name}: {own[-1]:.5f}", flush=True)
    return rows_of(losses)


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
