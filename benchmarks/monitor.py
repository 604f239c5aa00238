"""How near the figures of `monitor=True` come to those of the full shadow test, and with `--cost` what it takes.

The shadow test is that of `fidelity.py`, on every element. For the weights' noise, the shadows are a pair that differ
only in that one has bf16 weights. The cost is over the optimizer's own step and state, with no model beside them.
"""

from __future__ import annotations

import argparse
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

import leanadam
from benchmarks.contenders import GPT2_SHAPES, LLAMA_1B_SHAPES, TORCH, make_params
from benchmarks.fidelity import MEASURED_STEPS, STEPS, Shadow
from benchmarks.language_model import backward, make_model, read_words
from benchmarks.results import report, summary

RULES: dict[str, tuple[type[leanadam.Optimizer], tuple[str, ...]]] = {
    "AdamW": (leanadam.AdamW, ("bf16", "int8", "fp8", "int4")),
    "Lion": (leanadam.Lion, ("int8",)),
}
ROUNDINGS = (("stochastic", 1e-6), ("stochastic", 1e-4), ("nearest", 1e-5))
MODELS = {"GPT-2, 124M": GPT2_SHAPES, "Llama 3.2, 1.2B": LLAMA_1B_SHAPES}
ROUNDS = 24

Figures = dict[tuple[str, str], tuple[float, float]]
"""By run and figure: the monitor's, and the shadow test's."""


def compare(ids: torch.Tensor, seed: int) -> Figures:
    model, generator = make_model(seed), torch.Generator().manual_seed(seed)
    leader = TORCH(model.parameters(), lr=1e-3, weight_decay=0.0)
    watched = [param for param in model.parameters() if param.numel() >= 4096]
    watched = watched[seed:] + watched[:seed]  # which gives another sample
    shadows = {
        (rule, state): Shadow(cls, watched, lr=1e-3, weight_decay=0.0, state=state, seed=seed, monitor=state != "fp32")
        for rule, (cls, states) in RULES.items()
        for state in ("fp32", *states)
    }
    starts = [param.detach().bfloat16() for param in watched]
    pairs = {each: _rounded_and_wide(starts, *each) for each in ROUNDINGS}
    sums: dict[tuple[str, str], torch.Tensor] = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    for left in reversed(range(STEPS)):
        backward(model, ids, generator)
        grads: list[Any] = [param.grad for param in watched]
        for shadow in shadows.values():
            shadow.step(grads)
        for optimizer in (each for pair in pairs.values() for each in pair):
            for param, grad in zip(optimizer.param_groups[0]["params"], grads, strict=True):
                param.grad = grad.bfloat16().to(param.dtype)
            optimizer.step()
        leader.step()
        updates = {key: shadow.update().double() for key, shadow in shadows.items() if left <= MEASURED_STEPS}
        for (rule, state), update in updates.items() if left < MEASURED_STEPS else ():
            exact = updates[rule, "fp32"]
            sums[rule, state] += torch.stack([(update - exact).norm() / exact.norm(), update @ exact, exact @ exact])
    figures: Figures = {}
    for rule, state in (key for key in shadows if key[1] != "fp32"):
        health: Any = shadows[rule, state].optimizer.health()  # type: ignore[attr-defined]
        errors, along, length = sums[rule, state].tolist()
        figures[f"{rule}, {state}", "step error"] = health.step_error, errors / MEASURED_STEPS
        figures[f"{rule}, {state}", "gain"] = health.step_gain, along / length
    for (mode, lr), (rounded, wide) in pairs.items():
        kept, meant, start = map(_flat, (rounded.param_groups[0]["params"], wide.param_groups[0]["params"], starts))
        noise = float((kept - meant).norm() / (meant - start).norm())
        figures[f"{mode}, lr {lr:g}", "weight noise"] = rounded.health().weight_noise, noise
    return figures


def _rounded_and_wide(starts: list[torch.Tensor], mode: Any, lr: float) -> list[Any]:
    return [
        leanadam.AdamW8bit(
            [torch.nn.Parameter(each.to(dtype, copy=True)) for each in starts],
            lr,
            weights=mode,
            monitor=dtype is torch.bfloat16,
        )
        for dtype in (torch.bfloat16, torch.float32)
    ]


def _flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([each.detach().double().flatten() for each in tensors])


def _accuracy_rows(runs: list[Figures]) -> list[dict[str, Any]]:
    return [
        {
            "run": key[0],
            "figure": key[1],
            "shadow test": summary([run[key][1] for run in runs])["median"],
            "monitor": summary([run[key][0] for run in runs])["median"],
            "greatest difference, %": 100 * max(abs(run[key][0] / run[key][1] - 1) for run in runs),
        }
        for key in runs[0]
    ]


def cost(name: str) -> dict[str, Any]:
    """A difference of 1% between two long steps is lost in a machine's noise, so the monitor's calls are timed."""
    optimizer = leanadam.AdamW8bit(make_params(MODELS[name], torch.bfloat16), monitor=True)
    monitor: Any = optimizer._stepper.monitor
    spent = [0.0]

    def timed(function: Any) -> Any:
        def call(*arguments: Any) -> Any:
            start = time.thread_time()
            result = function(*arguments)
            spent[0] += time.thread_time() - start
            return result

        return call

    for method in ("_before_update", "_take", "_after_update", "end_step"):
        setattr(monitor, method, timed(getattr(monitor, method)))
    rounds = []
    for _ in range(ROUNDS + 2):
        spent[0], start = 0.0, time.thread_time()
        optimizer.step()
        rounds.append((spent[0], time.thread_time() - start - spent[0]))
    memory, start = optimizer.memory(), time.thread_time()
    optimizer.health()
    return {
        "model": name,
        "step, ms": summary([1e3 * step for _, step in rounds[2:]])["median"],
        "monitor, ms": summary([1e3 * own for own, _ in rounds[2:]])["median"],
        "% of the step": summary([100 * own / step for own, step in rounds[2:]]),
        "monitor, MB": memory.host_buffer_bytes / 1e6,
        "% of the state": 100 * memory.host_buffer_bytes / (memory.state_bytes - memory.host_buffer_bytes),
        "health(), ms": 1e3 * (time.thread_time() - start),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="WikiText-2's validation split, for the published figures")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cost", action="store_true", help="measure time and memory, which takes 9 GB")
    args = parser.parse_args()
    if args.cost:
        report("monitor_cost", list(map(cost, MODELS)))
        return
    ids = read_words(args.text)
    report("monitor", _accuracy_rows([compare(ids, seed) for seed in range(args.seeds)]), keep=args.text is not None)


if __name__ == "__main__":
    main()
