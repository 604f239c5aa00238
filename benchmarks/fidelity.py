"""The shadow test: how far each optimizer's updates lie from fp32 AdamW's, given the same gradients.

fp32 AdamW trains a small model, and every contender gets its gradients, on weights of its own, with no decay. Over the
tensors of 4,096 elements or more, *step error* is the relative error of an update, averaged over the last 100 steps,
and *drift* is that of the sum of all updates.

A bias takes thousands of steps to build up at beta2 = 0.999. So `--long` runs 20,000 on a smaller model, and gives the
*gain*: the length of the updates along fp32's, over the length of fp32's.
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import leanadam
from benchmarks.contenders import LOW_BIT_PEERS, TORCH, Factory, ours
from benchmarks.language_model import backward, make_model, read_words
from benchmarks.results import MEASURED, report, summary

STEPS, MEASURED_STEPS = 600, 100
LONG_STEPS, LONG_MEASURED_STEPS, LONG_WIDTH, LONG_VOCABULARY = 20_000, 2_000, 64, 512
LOSSY = ("fp16", "bf16", "int8", "fp8", "int4")
FACTORED = {
    "factored": ours(cls=leanadam.AdamWFactored),
    "factored, embeddings too": ours(cls=leanadam.AdamWFactored, factor_embeddings=True),
}
CONTENDERS = {**{state: ours(state=state) for state in LOSSY}, **FACTORED, **LOW_BIT_PEERS}
LONG_RUNS: dict[str, tuple[Factory, dict[str, Any], tuple[str, ...]]] = {
    "AdamW": (leanadam.AdamW, {}, LOSSY),
    "AMSGrad": (leanadam.AdamW, {"amsgrad": True}, LOSSY),
    "Lion": (leanadam.Lion, {}, ("bf16", "int8")),
    "factored": (leanadam.AdamWFactored, {}, ("int4",)),
    "factored, embeddings too": (leanadam.AdamWFactored, {"factor_embeddings": True}, ("int4",)),
}


class Shadow:
    """An optimizer on weights that start at zero, and so are the sum of its updates."""

    def __init__(self, build: Factory, like: list[torch.Tensor], **options: Any) -> None:
        self._params = [torch.nn.Parameter(torch.zeros_like(param)) for param in like]
        self.optimizer = build(self._params, **options)
        self.total = self._flat()

    def step(self, grads: list[Any]) -> None:
        for param, grad in zip(self._params, grads, strict=True):
            param.grad = grad.clone()
        self.optimizer.step()

    def update(self) -> torch.Tensor:
        """How far the weights have moved since this was last asked."""
        before, self.total = self.total, self._flat()
        return self.total - before

    def _flat(self) -> torch.Tensor:
        return torch.cat([param.detach().flatten() for param in self._params])


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def shadow_test(ids: torch.Tensor, beta2: float, seed: int, names: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Each contender's step error and drift."""
    options: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, beta2), "weight_decay": 0.0}
    model, generator = make_model(seed), torch.Generator().manual_seed(seed)
    leader = TORCH(model.parameters(), **options)
    watched = [param for param in model.parameters() if param.numel() >= 4096]
    reference = Shadow(TORCH, watched, **options)
    shadows = {name: Shadow(CONTENDERS[name], watched, **options) for name in names}
    errors: dict[str, float] = defaultdict(float)
    for step in range(STEPS):
        backward(model, ids, generator)
        grads = [param.grad for param in watched]
        reference.step(grads)
        expected = reference.update()
        for name, shadow in shadows.items():
            shadow.step(grads)
            update = shadow.update()
            if step >= STEPS - MEASURED_STEPS:
                errors[name] += _error(update, expected) / MEASURED_STEPS
        leader.step()
    return {name: (errors[name], _error(shadow.total, reference.total)) for name, shadow in shadows.items()}


def long_test(ids: torch.Tensor, seed: int, names: Sequence[str]) -> dict[tuple[str, str], tuple[float, float]]:
    """The gain of each format under each of these rules: against the same rule with fp32 state, and against AdamW."""
    model, generator = make_model(seed, LONG_WIDTH, LONG_VOCABULARY), torch.Generator().manual_seed(seed)
    ids = ids.masked_fill(ids >= LONG_VOCABULARY, 0)
    leader = TORCH(model.parameters(), lr=1e-3, weight_decay=0.0)
    watched = [param for param in model.parameters() if param.numel() >= 4096]
    shadows = {
        (rule, state): Shadow(ours(cls=cls, state=state, seed=seed, **options), watched, lr=1e-3, weight_decay=0.0)
        for rule, (cls, options, states) in LONG_RUNS.items()
        for state in (("fp32", *states) if rule in names else ("fp32",) if rule == "AdamW" else ())
    }
    along: dict[tuple[str, str, str], float] = defaultdict(float)
    for left in reversed(range(LONG_STEPS)):
        backward(model, ids, generator, sequence=32, batch=4)
        for shadow in shadows.values():
            shadow.step([param.grad for param in watched])
        leader.step()
        if left <= LONG_MEASURED_STEPS:  # the first of these updates is the sum of all that came before
            updates = {key: shadow.update() for key, shadow in shadows.items()}
        if left < LONG_MEASURED_STEPS:
            for rule, state in shadows:
                for other in {rule, "AdamW"}:
                    along[rule, state, other] += float(updates[rule, state] @ updates[other, "fp32"])

    def gain(rule: str, state: str, other: str) -> float:
        return along[rule, state, other] / along[other, "fp32", other]

    return {key: (gain(*key, key[0]), gain(*key, "AdamW")) for key in shadows if key[1] != "fp32"}


def _long_rows(ids: torch.Tensor, seeds: int, names: Sequence[str]) -> list[dict[str, Any]]:
    runs, rows = [long_test(ids, seed, names) for seed in range(seeds)], []
    for rule, state in runs[0]:
        own, adams = zip(*(run[rule, state] for run in runs), strict=True)
        rows.append({"rule": rule, "state": state, "gain": summary(own)})
        rows[-1] |= {"gain along AdamW": summary(adams)} if rule in FACTORED else {}
    return rows


def _with_recorded(name: str, key: str, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """After the recorded rows of the contenders that did not run."""
    recorded = json.loads((MEASURED / f"{name}.json").read_text())["rows"]
    return [row for row in recorded if row[key] not in {each[key] for each in rows}] + rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="WikiText-2's validation split, for the published figures")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--long", action="store_true", help="measure the gain after 20,000 steps")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these contenders, or with --long these rules")
    args = parser.parse_args()
    known = LONG_RUNS if args.long else CONTENDERS
    if not set(names := args.only or list(known)) <= set(known):
        parser.error(f"--only takes some of {list(known)}")
    ids = read_words(args.text)
    if args.long:
        report("gain", _with_recorded("gain", "rule", _long_rows(ids, args.seeds, names)), keep=args.text is not None)
        return
    rows = []
    for beta2 in (0.999, 0.95):
        runs = []
        for seed in range(args.seeds):
            print(f"beta2 {beta2}, seed {seed}", flush=True)
            runs.append(shadow_test(ids, beta2, seed, names))
        for name in names:
            step_errors, drifts = zip(*(run[name] for run in runs), strict=True)
            rows.append(
                {"beta2": beta2, "optimizer": name, "step error": summary(step_errors), "drift": summary(drifts)}
            )
    report("fidelity", _with_recorded("fidelity", "optimizer", rows), keep=args.text is not None)


if __name__ == "__main__":
    main()
