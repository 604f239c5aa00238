"""SIMULATED: the time of a training iteration at Llama 3 8B's shapes, under each way of offloading.

leanadam's own scheduling code runs on the tests' simulated accelerator, against a clock with stated rates. No kernel
runs, and the large tensors take no memory.
"""

from __future__ import annotations

import argparse
import importlib
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import leanadam
from benchmarks.results import report

_WIDTH, _KEYS, _HIDDEN, _VOCABULARY = 4096, 1024, 14336, 128256
_ATTENTION = (_WIDTH, _WIDTH), (_KEYS, _WIDTH), (_KEYS, _WIDTH), (_WIDTH, _WIDTH)
_LAYER = (_WIDTH,), *_ATTENTION, (_WIDTH,), (_HIDDEN, _WIDTH), (_HIDDEN, _WIDTH), (_WIDTH, _HIDDEN)
LLAMA_8B_SHAPES = (_VOCABULARY, _WIDTH), *_LAYER * 32, (_WIDTH,), (_VOCABULARY, _WIDTH)

_FORWARD_SHARE = 0.25  # the backward pass takes twice as long, and runs the forward pass again


class Case(NamedTuple):
    placement: str
    gradients: str
    micro_batches: int = 1
    target: float | None = None
    extra: Mapping[str, Any] = {}
    gpu_seconds: float = 4.0
    """Of one micro-batch's forward and backward pass."""
    clips_in_torch: bool = False

    def options(self) -> dict[str, Any]:
        clipping = {} if self.gradients == "release" or self.clips_in_torch else {"max_grad_norm": 1.0}
        chosen = {"placement": self.placement, "gradients": self.gradients}
        return {"state": "int8", "weights": "stochastic"} | chosen | clipping | dict(self.extra)

    def __str__(self) -> str:
        extra = "".join(f", `{key}={value}`" for key, value in self.extra.items())
        return f"`{self.placement}`, `{self.gradients}`{extra}" + ", torch's clipper" * self.clips_in_torch


CASES = (
    Case("device", "keep"),
    Case("swap", "keep"),
    Case("swap", "release", target=1.05),
    Case("swap", "offload", target=1.4),
    Case("swap", "offload", target=1.4, clips_in_torch=True),
    Case("swap", "offload", 4, target=1.15),
    Case("swap", "offload", 4, extra={"accumulate_in": "bf16"}),
    Case("cpu", "offload", target=1.7),
    Case("cpu", "offload", extra={"weights": "exact"}),
    Case("cpu", "release"),
    Case("swap", "offload", 4, gpu_seconds=1.0),
    Case("cpu", "offload", 4, gpu_seconds=1.0),
)


class _Layer(torch.autograd.Function):
    """Keeps the GPU busy for one parameter's share of the backward pass, and then gives its gradient."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, param: Tensor, timing: Any, seconds: float) -> Tensor:
        context.kept = param, timing, seconds
        return hidden.view(1)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        param, timing, seconds = context.kept
        timing.queue("compute", seconds=seconds)
        return grad, torch.empty_like(param), None, None


def simulate(case: Case, shapes: Sequence[tuple[int, ...]] = LLAMA_8B_SHAPES) -> tuple[float, int]:
    """An iteration's seconds, and its waits on the host. The first shape is an embedding, which takes no time."""
    sizes = [0, *map(math.prod, shapes[1:])]
    backward_seconds = [(1 - _FORWARD_SHARE) * case.gpu_seconds * size / sum(sizes) for size in sizes]
    with importlib.import_module("support.simulated.timing").timed() as timing:
        params = [torch.empty(shape, dtype=torch.bfloat16, device="npu").requires_grad_() for shape in shapes]
        optimizer, clock = leanadam.AdamW(params, **case.options()), timing.clock
        for micro_batches in (1, case.micro_batches):  # the first step allocates, and learns the order of gradients
            start, waits = clock.now, clock.waits
            for _ in range(micro_batches):
                timing.queue("compute", seconds=_FORWARD_SHARE * case.gpu_seconds)
                hidden = torch.empty(1, device="npu")
                for param, seconds in zip(params, backward_seconds, strict=True):
                    hidden = _Layer.apply(hidden, param, timing, seconds)  # type: ignore[no-untyped-call]
                hidden.backward(hidden.detach())
            if case.clips_in_torch:
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            waits = clock.waits - waits
            hidden.item()  # as a loss is logged
        return clock.now - start, waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, help="only these, counted from 0, and then nothing is kept")
    numbers = parser.parse_args().rows
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    rows = []
    for case in [CASES[number] for number in numbers] or CASES:
        seconds, waits = simulate(case)
        rows.append(
            {
                "placement and gradients": str(case),
                "the GPU's own seconds": f"{case.micro_batches} x {case.gpu_seconds:g}",
                "simulated seconds": seconds,
                "ratio": f"{seconds / (case.micro_batches * case.gpu_seconds):.3f}",
                "target": case.target or "",
                "waits on the host": waits,
            }
        )
    report("offload", rows, keep=not numbers)


if __name__ == "__main__":
    main()
