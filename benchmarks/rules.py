"""The rules beside fp32 AdamW, on paired seeds: `training.py`'s model from scratch, and `finetuning.py`'s.

It runs only the contenders that are named, and the reference if that has no record. Every run is recorded as it ends.
All get AdamW's hyperparameters, untuned. In fine-tuning all keep exact weights, as the reference's fp32 masters do.
"""

from __future__ import annotations

import argparse
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import leanadam
from benchmarks import finetuning, training
from benchmarks.paired import REFERENCE, Builder, on_parameters, rows_of
from benchmarks.results import MEASURED, environment, table

SEEDS = 3
STEPS = {"scratch": 600, "finetuning": 20}


def muon(optimizer_class: type[leanadam.Muon]) -> Builder:
    def build(model: Any, betas: tuple[float, float] = (0.9, 0.999), **options: Any) -> torch.optim.Optimizer:
        groups = leanadam.muon_groups(model)
        return optimizer_class(groups, adjust_lr_fn="match_rms_adamw", adam_betas=betas, weights="exact", **options)

    return build


def factored(**fixed: Any) -> Builder:
    return on_parameters(functools.partial(leanadam.AdamWFactored, weights="exact", **fixed))


CONTENDERS: dict[str, Builder] = {
    "fp32 Muon": muon(leanadam.Muon),
    "Muon8bit": muon(leanadam.Muon8bit),
    "fp32 AdamWFactored": factored(state="fp32"),
    "AdamWFactored": factored(),
    "AdamWFactored, embeddings too": factored(factor_embeddings=True),
}


def read_record(name: str) -> dict[str, Any]:
    """Its held-out losses by task, in the order of the seeds, and what they were measured on."""
    return json.loads(_path(name).read_text()) if _path(name).exists() else {}


def rows(task: str) -> list[dict[str, Any]]:
    """Of those that have all their runs."""
    losses = {name: read_record(name).get(task, []) for name in (REFERENCE, *CONTENDERS)}
    return rows_of({name: own for name, own in losses.items() if len(own) == SEEDS})


def _path(name: str) -> Path:
    return MEASURED / "rules" / f"{re.sub(r'[^a-z0-9]+', '_', name.lower()).strip('_')}.json"


def _task(task: str, wikitext: Path) -> tuple[Builder, Callable[[Builder, int], float]]:
    """Its reference, and the function from a builder and a seed to the held-out loss."""
    module: Any = training if task == "scratch" else finetuning
    arguments = (0.999,) if task == "scratch" else ()
    loss = functools.partial(module.held_out_loss, module.read_texts(wikitext), STEPS[task], *arguments)
    return on_parameters(module.CONTENDERS[REFERENCE]), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="a folder with WikiText-2's valid.txt, to train on, and test.txt")
    parser.add_argument("contenders", nargs="+", choices=[REFERENCE, *CONTENDERS])
    parser.add_argument("--tasks", nargs="+", choices=list(STEPS), default=list(STEPS))
    args = parser.parse_args()
    for task in args.tasks:
        reference, held_out_loss = _task(task, args.wikitext)
        lacking = [REFERENCE] * (len(read_record(REFERENCE).get(task, [])) < SEEDS)
        for name in dict.fromkeys([*lacking, *args.contenders]):
            losses = []
            for seed in range(SEEDS):
                losses.append(round(held_out_loss(CONTENDERS.get(name, reference), seed), 5))
                print(f"{task}, seed {seed}, {name}: {losses[-1]}", flush=True)
                record = read_record(name) | {"optimizer": name, "environment": environment(), task: losses}
                _path(name).parent.mkdir(exist_ok=True)
                _path(name).write_text(json.dumps(record, indent=1) + "\n")
        print(table(rows(task)))


if __name__ == "__main__":
    main()
