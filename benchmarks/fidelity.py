"""The shadow test: how far each optimizer's updates lie from fp32 AdamW's, given the same gradients.

fp32 AdamW trains a small model, and every contender gets its gradients, on weights of its own, with no decay. Over the
tensors of 4,096 elements or more, *step error* is the relative error of an update, averaged over the last 100 steps,
and *drift* is that of the sum of all updates.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import LOW_BIT_PEERS, TORCH, Factory, ours
from benchmarks.language_model import backward, make_model, read_words
from benchmarks.results import report, summary

STEPS, MEASURED_STEPS = 600, 100
CONTENDERS = {**{state: ours(state=state) for state in ("fp16", "bf16", "int8", "fp8", "int4")}, **LOW_BIT_PEERS}


class Shadow:
    """An optimizer on weights that start at zero, and so are the sum of its updates."""

    def __init__(self, build: Factory, like: list[torch.Tensor], **options: Any) -> None:
        self._params = [torch.nn.Parameter(torch.zeros_like(param)) for param in like]
        self._optimizer = build(self._params, **options)
        self.total = self._flat()

    def step(self, grads: list[Any]) -> torch.Tensor:
        """Returns the update."""
        for param, grad in zip(self._params, grads, strict=True):
            param.grad = grad.clone()
        self._optimizer.step()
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
        expected = reference.step(grads)
        for name, shadow in shadows.items():
            update = shadow.step(grads)
            if step >= STEPS - MEASURED_STEPS:
                errors[name] += _error(update, expected) / MEASURED_STEPS
        leader.step()
    return {name: (errors[name], _error(shadow.total, reference.total)) for name, shadow in shadows.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="WikiText-2's validation split, for the published figures")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    ids = read_words(args.text)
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
