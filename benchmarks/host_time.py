"""The host's part of a step of the `triton` backend. It needs no GPU: tensors are on the CPU, and kernels do nothing.

With LoRA's small tensors the host takes longer than the GPU, so it is timed in turn with torch's fused AdamW, whose two
operators do nothing either. Lossless state is timed at the shapes of Llama 3 8B, in memory that is never touched.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

import leanadam
from benchmarks.contenders import ADAPTER_SHAPES, LLAMA_8B_MATRICES
from benchmarks.results import report, summary
from leanadam.backends import Scalars, Work
from leanadam.backends.triton import TritonBackend, kernels, launch
from leanadam.formats import FORMATS
from leanadam.formats.coding import Coding
from leanadam.formats.lossless.pages import page_sizes
from leanadam.formats.stored import Stored
from leanadam.placement import Updater
from leanadam.rules import RULES
from leanadam.tensors.shards import Shard
from leanadam.weights import STOCHASTIC


def _nothing(*arguments: Any, **keywords: Any) -> None:
    pass


def switch_off_the_device() -> None:
    stand_ins: list[tuple[Any, str, Any]] = [
        (TritonBackend, "is_emulated", True),
        (kernels.Kernel, "run", _nothing),
        (launch, "gpu_of", lambda device: kernels.Gpu("cuda", warp_size=32, multiprocessors=132)),
        (torch.Tensor, "cumsum_", lambda self, dim: self),
        (torch, "_fused_adamw_", _nothing),
        (torch, "_foreach_add_", _nothing),
    ]
    for owner, name, stand_in in stand_ins:
        setattr(owner, name, stand_in)


def seconds_of(function: Callable[[], object]) -> float:
    start = time.thread_time()
    function()
    return time.thread_time() - start


def lora(rounds: int, moves_gradients: bool) -> dict[str, Any]:
    params = [torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ADAPTER_SHAPES]
    gradients = itertools.cycle([[torch.empty_like(param) for param in params] for _ in range(1 + moves_gradients)])
    ours, theirs = leanadam.AdamW8bit(params, backend="triton"), torch.optim.AdamW(params, fused=True)
    times = []
    for _ in range(3 + rounds):
        for param, grad in zip(params, next(gradients), strict=True):
            param.grad = grad
        times.append((seconds_of(ours.step), seconds_of(theirs.step)))
    return {
        "step": f"int8, {len(params)} LoRA tensors" + ", gradients at new addresses" * moves_gradients,
        "ms": summary([1000 * own for own, _ in times[3:]]),
        "over torch's fused": summary([own / other for own, other in times[3:]]),
    }


def lossless(rounds: int) -> dict[str, Any]:
    rule, state, cpu = RULES["adam"], FORMATS["lossless"], torch.device("cpu")
    coding, works = Coding(state, STOCHASTIC, state.block_size(None), rule.buffers[:1]), []
    for row, shape in enumerate(LLAMA_8B_MATRICES):
        stored = Stored.empty(coding, Shard.whole(shape), cpu, torch.bfloat16)
        tensors = {
            spec.name: [torch.empty(8, dtype=spec.dtype) for _ in page_sizes(stored.layout.size)]
            if spec.resizes
            else torch.empty(spec.shape(stored.layout), dtype=spec.dtype)
            for spec in coding.specs
        }
        weights, grad = (torch.empty(shape, dtype=torch.bfloat16) for _ in range(2))
        works.append(Work(weights, grad, stored._replace(tensors=tensors), row))
    updater, waits, read = Updater(rule, TritonBackend()), itertools.count(), torch.Tensor.cpu

    def counted(tensor: torch.Tensor) -> torch.Tensor:
        next(waits)
        return read(tensor)

    def step() -> None:
        values = torch.zeros(len(works), len(rule.ScalarRow._fields), dtype=torch.float64)
        updater.begin(Scalars(values, torch.zeros(len(works), dtype=torch.int64)))
        updater.update(works, repeats=True)

    torch.Tensor.cpu = counted  # type: ignore[assignment, method-assign]
    torch.zeros = functools.cache(torch.zeros)  # filling is the device's work, and nothing writes to them
    times = [1000 * seconds_of(step) for _ in range(1 + rounds)]
    return {"step": "lossless, Llama 3 8B", "ms": summary(times[1:]), "waits": next(waits) // len(times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()
    torch.set_num_threads(1)
    switch_off_the_device()
    rows = [lora(args.rounds, False), lora(args.rounds, True), lossless(max(args.rounds // 20, 1))]
    report("host_time", rows, keep=args.rounds == parser.get_default("rounds"))


if __name__ == "__main__":
    main()
