"""The shadow test: how far each optimizer's updates lie from fp32 AdamW's, given the same gradients.

fp32 AdamW trains a small model, and every contender gets its gradients, on weights of its own, with no decay. Over the
tensors of 4,096 elements or more, *step error* is the relative error of an update, averaged over the last 100 steps,
and *drift* is that of the sum of all updates.

A bias takes thousands of steps to build up at beta2 = 0.999. So `--long` runs 20,000 on a smaller model, and gives the
*gain*: the length of the updates along fp32's, over the length of fp32's.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

import leanadam
from benchmarks.contenders import LOW_BIT_PEERS, TORCH, Factory, ours
from benchmarks.language_model import backward, make_model, read_words
from benchmarks.results import report, summary

STEPS, MEASURED_STEPS = 600, 100
LONG_STEPS, LONG_MEASURED_STEPS, LONG_WIDTH, LONG_VOCABULARY = 20_000, 2_000, 64, 512
LOSSY = ("fp16", "bf16", "int8", "fp8", "int4")
CONTENDERS = {**{state: ours(state=state) for state in LOSSY}, **LOW_BIT_PEERS}
LONG_RUNS: dict[str, tuple[Factory, dict[str, Any], tuple[str, ...]]] = {
    "AdamW": (leanadam.AdamW, {}, LOSSY),
    "AMSGrad": (leanadam.AdamW, {"amsgrad": True}, LOSSY),
    "Lion": (leanadam.Lion, {}, ("bf16", "int8")),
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


def shadow_test(ids: torch.Tensor, beta2: float, seed: int) -> dict[str, tuple[float, float]]:
    """Each contender's step error and drift."""
    options: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, beta2), "weight_decay": 0.0}
    model, generator = make_model(seed), torch.Generator().manual_seed(seed)
    leader = TORCH(model.parameters(), **options)
    watched = [param for param in model.parameters() if param.numel() >= 4096]
    reference = Shadow(TORCH, watched, **options)
    shadows = {name: Shadow(build, watched, **options) for name, build in CONTENDERS.items()}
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


def long_test(ids: torch.Tensor, seed: int) -> dict[tuple[str, str], float]:
    """The gain of each format under each rule, against the same rule with fp32 state."""
    model, generator = make_model(seed, LONG_WIDTH, LONG_VOCABULARY), torch.Generator().manual_seed(seed)
    ids = ids.masked_fill(ids >= LONG_VOCABULARY, 0)
    leader = TORCH(model.parameters(), lr=1e-3, weight_decay=0.0)
    watched = [param for param in model.parameters() if param.numel() >= 4096]
    shadows = {
        (rule, state): Shadow(ours(cls=cls, state=state, seed=seed, **options), watched, lr=1e-3, weight_decay=0.0)
        for rule, (cls, options, states) in LONG_RUNS.items()
        for state in ("fp32", *states)
    }
    along: dict[tuple[str, str], float] = defaultdict(float)
    for left in reversed(range(LONG_STEPS)):
        backward(model, ids, generator, sequence=32, batch=4)
        for shadow in shadows.values():
            shadow.step([param.grad for param in watched])
        leader.step()
        if left <= LONG_MEASURED_STEPS:  # the first of these updates is the sum of all that came before
            updates = {key: shadow.update() for key, shadow in shadows.items()}
        if left < LONG_MEASURED_STEPS:
            for rule, state in shadows:
                along[rule, state] += float(updates[rule, state] @ updates[rule, "fp32"])
    return {(rule, state): along[rule, state] / along[rule, "fp32"] for rule, state in shadows if state != "fp32"}


def _long_rows(ids: torch.Tensor, seeds: int) -> list[dict[str, Any]]:
    runs = [long_test(ids, seed) for seed in range(seeds)]
    return [
        {"rule": rule, "state": state, "gain": summary([run[rule, state] for run in runs])} for rule, state in runs[0]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="WikiText-2's validation split, for the published figures")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--long", action="store_true", help="measure the gain after 20,000 steps")
    args = parser.parse_args()
    ids = read_words(args.text)
    if args.long:
        report("gain", _long_rows(ids, args.seeds), keep=args.text is not None)
        return
    rows = []
    for beta2 in (0.999, 0.95):
        runs = []
        for seed in range(args.seeds):
            print(f"beta2 {beta2}, seed {seed}", flush=True)
            runs.append(shadow_test(ids, beta2, seed))
        for name in CONTENDERS:
            step_errors, drifts = zip(*(run[name] for run in runs), strict=True)
            rows.append(
                {"beta2": beta2, "optimizer": name, "step error": summary(step_errors), "drift": summary(drifts)}
            )
    report("fidelity", rows, keep=args.text is not None)


if __name__ == "__main__":
    main()
