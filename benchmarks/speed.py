"""Time per step over that of `torch.optim.AdamW(fused=True)` on fp32 weights of the same shapes, or of a named peer.

Each round times the reference and then the contender, so that both meet the same state of a noisy machine.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import leanadam
from benchmarks import contenders
from benchmarks.contenders import GPT2_SHAPES, LORA_SHAPES, Factory, make_params, ours
from benchmarks.results import report, summary
from leanadam.formats import FORMATS
from leanadam.state.values import bytes_in

_ROUNDS = 8
_LONGEST_SECONDS = 8  # a contender that has taken this long gets no further pass


class Row(NamedTuple):
    name: str
    build: Factory
    dtype: torch.dtype = torch.float32
    lora: bool = False
    against: str = "torch"


_FACTORED = ours(cls=leanadam.AdamWFactored, factor_embeddings=True)

ROWS = [
    *(Row(state, ours(state=state)) for state in FORMATS),
    *(Row(f"{state}, AVX2", ours("avx2", state=state)) for state in ("int8", "int4", "lossless")),
    Row("int8, baseline", ours("baseline", state="int8")),
    Row("int8, torch backend", ours(state="int8", backend="torch")),
    Row("int8, bf16 weights", ours(state="int8"), torch.bfloat16),
    Row("int8, 2,000 LoRA tensors", ours(state="int8"), lora=True),
    Row("Lion8bit", ours(cls=leanadam.Lion8bit), against="int8"),
    Row("Lion8bit, AVX2", ours("avx2", cls=leanadam.Lion8bit), against="int8, AVX2"),
    Row("Lion8bit, bf16 weights", ours(cls=leanadam.Lion8bit), torch.bfloat16, against="int8, bf16 weights"),
    Row("AdamWFactored", _FACTORED, against="int8"),
    Row("AdamWFactored, AVX2", ours("avx2", cls=leanadam.AdamWFactored, factor_embeddings=True), against="int8, AVX2"),
    Row("AdamWFactored, bf16 weights", _FACTORED, torch.bfloat16, against="int8, bf16 weights"),
    Row("fp32, bf16 weights, exact", ours(weights="exact"), torch.bfloat16),
    Row("AdamWScale, bf16 weights, Kahan", ours(cls=leanadam.AdamWScale, kahan_sum=True), torch.bfloat16),
    Row("optimi, bf16 weights, Kahan", contenders.OPTIMI_KAHAN, torch.bfloat16),
    Row("CPUAdam", ours(cls=leanadam.CPUAdam), against="DeepSpeed"),
    Row("CPUAdam, int8", ours(cls=leanadam.CPUAdam, state="int8"), against="DeepSpeed"),
    Row("DeepSpeedCPUAdam", contenders.DEEPSPEED),
    *(Row(name, build) for name, build in contenders.LOW_BIT_PEERS.items()),
]


@functools.cache
def _params(lora: bool, dtype: torch.dtype) -> list[torch.Tensor]:
    return make_params(list(LORA_SHAPES if lora else GPT2_SHAPES), dtype)


@functools.cache
def _reference(lora: bool, name: str) -> torch.optim.Optimizer:
    """`name` is that of a peer, or of another row."""
    rows = [Row("torch", contenders.TORCH), Row("DeepSpeed", contenders.DEEPSPEED), *ROWS]
    row = next(row for row in rows if row.name == name)
    return row.build(_params(lora, row.dtype))


@functools.cache
def _streams() -> list[torch.Tensor]:
    return [torch.zeros(2**26) for _ in range(2)]


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def bandwidth() -> float:
    """In bytes a second, of an in-place addition, which reads two streams and writes one back."""
    sums, addends = _streams()
    return 3 * sums.nbytes / seconds(lambda: sums.add_(addends))


class Round(NamedTuple):
    theirs: float
    own: float
    bandwidth: float
    moved: int
    """The bytes that a step must move: weights and state both ways, and gradients one way."""
    bytes_each: float


def measure(row: Row) -> list[Round]:
    params = _params(row.lora, row.dtype)
    reference, optimizer = _reference(row.lora, row.against), row.build(params, lr=1e-5)
    for _ in range(2):  # allocation and compilation
        reference.step()
        optimizer.step()
    state = bytes_in(optimizer.state_dict()["state"])
    sizes = 3 * sum(param.nbytes for param in params) + 2 * state, state / sum(param.numel() for param in params)
    return [Round(seconds(reference.step), seconds(optimizer.step), bandwidth(), *sizes) for _ in range(_ROUNDS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="ROW", choices=[row.name for row in ROWS], help="keeps no data")
    parser.add_argument("--passes", type=int, default=5, help="over all rows: a machine's load changes by the minute")
    args = parser.parse_args()
    runnable = contenders.instruction_sets()
    rows = [
        row for row in ROWS if row.name in (args.only or [row.name]) and ("AVX2" not in row.name or "avx2" in runnable)
    ]
    timings: dict[Row, list[Round]] = {row: [] for row in rows}
    for number in range(args.passes):
        for row, rounds in timings.items():
            if sum(each.own for each in rounds) < _LONGEST_SECONDS:
                print(f"Pass {number + 1}: {row.name}", flush=True)
                rounds += measure(row)
    results = [
        {
            "optimizer": row.name,
            "against": row.against,
            "ratio": summary([each.own / each.theirs for each in rounds]),
            "ms": 1e3 * statistics.median(each.own for each in rounds),
            "its ms": 1e3 * statistics.median(each.theirs for each in rounds),
            "bytes each": rounds[0].bytes_each,
            "% of bandwidth": 100 * statistics.median(each.moved / each.own / each.bandwidth for each in rounds),
            "bandwidth, GB/s": statistics.median(each.bandwidth for each in rounds) / 1e9,
        }
        for row, rounds in timings.items()
    ]
    print(f"leanadam runs on {runnable[0]} unless a row says otherwise.")
    if runnable[0] != "avx512":
        print("The docs give these figures as those of AVX-512, so they are not kept.")
    report("speed", results, keep=not args.only and runnable[0] == "avx512")


if __name__ == "__main__":
    main()
