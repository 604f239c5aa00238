"""A step on a GPU at Llama 3.2 1B's shapes with bf16 weights, beside a plain copy, torch's fused AdamW and the peers.

Bandwidth counts what a step must move: weights both ways, gradients one way and state both ways. An offloaded step is
compared with the slowest of its stages, each timed alone.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import leanadam
from benchmarks.contenders import LLAMA_1B_SHAPES, LOW_BIT_PEERS, TORCH, Factory, make_params, ours
from benchmarks.results import report, summary
from leanadam.checkpoint.values import bytes_in


class Bench:
    def __init__(self, rehearse: bool) -> None:
        self.on_gpu, self.rounds = not rehearse, 1 if rehearse else 7
        self.device = "cuda" if self.on_gpu else "cpu"
        self.shapes: list[tuple[int, ...]] = list(LLAMA_1B_SHAPES) if self.on_gpu else [(16, 256)]
        self.params = make_params(self.shapes, torch.bfloat16, self.device)
        self.weight_bytes = sum(param.nbytes for param in self.params)
        self._source, self._target = (
            torch.empty(self.weight_bytes, dtype=torch.uint8, device=self.device) for _ in "ab"
        )

    def seconds(self, action: Callable[[], object]) -> float:
        """Of one of several calls in a row: in training, too, the host prepares a step while the device is busy."""
        calls, wait = (3, torch.cuda.synchronize) if self.on_gpu else (1, torch.cpu.synchronize)
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            action()
        wait()
        return (time.perf_counter() - start) / calls

    def measure(self, build: Factory) -> dict[str, Any]:
        before = self._reset_peak()
        optimizer = build(self.params, lr=1e-5)
        for _ in range(1 + self.on_gpu):
            optimizer.step()
        pairs = [(self.seconds(optimizer.step), self.seconds(self._copy)) for _ in range(self.rounds)]
        row: dict[str, Any] = {"ms": summary([1e3 * own for own, _ in pairs]), "launches": self._launches(optimizer)}
        row["peak GB"] = (torch.cuda.max_memory_allocated() - before) / 1e9 if self.on_gpu else ""
        moved = 3 * self.weight_bytes + 2 * bytes_in(optimizer.state_dict()["state"])
        row["GB/s"] = moved / statistics.median(own for own, _ in pairs) / 1e9
        row["% of a copy's"] = summary([100 * (moved / own) / (2 * self.weight_bytes / copy) for own, copy in pairs])
        return row

    def measure_offloaded(self, placement: str) -> dict[str, Any]:
        options: dict[str, Any] = {"state": "int8", "weights": "stochastic"}
        row = self.measure(lambda params, lr: leanadam.AdamW(params, lr, placement=placement, **options))  # type: ignore[arg-type]
        alone = leanadam.AdamW(
            self.params if placement == "swap" else make_params(self.shapes, torch.bfloat16), **options
        )
        alone.step()
        state_bytes = alone.memory().state_bytes
        up, down = (state_bytes, state_bytes) if placement == "swap" else (self.weight_bytes, 2 * self.weight_bytes)
        near = self._source[: 2**28]
        far = torch.empty(len(near), dtype=torch.uint8, pin_memory=self.on_gpu)
        stages = (
            self.seconds(alone.step),
            self.seconds(lambda: near.copy_(far, non_blocking=True)) * up / len(near),
            self.seconds(lambda: far.copy_(near, non_blocking=True)) * down / len(near),
        )
        return row | {
            "GB/s": "",
            "% of a copy's": "",
            "over its slowest stage": row["ms"]["median"] / 1e3 / max(stages),
        }

    def _copy(self) -> None:
        self._target.copy_(self._source)

    def _reset_peak(self) -> int:
        if not self.on_gpu:
            return 0
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()

    def _launches(self, optimizer: torch.optim.Optimizer) -> int:
        with torch.profiler.profile() as profile:
            optimizer.step()
            self.seconds(lambda: None)
        on_device = (event.name for event in profile.events() or () if event.device_type.name == "CUDA")
        return sum(not name.startswith(("Memcpy", "Memset", "Optimizer.")) for name in on_device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3600, help="after which no further row is started")
    parser.add_argument("--rehearse", action="store_true", help="tiny tensors on the CPU, under TRITON_INTERPRET=1")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if args.rehearse:
        torch.compiler.set_stance("force_eager")
    deadline, bench = time.monotonic() + args.seconds, Bench(args.rehearse)
    states = ("int8", "int4", "fp8", "bf16", "fp32", "lossless_bf16")
    plans: dict[str, tuple[Callable[[Any], dict[str, Any]], Any]] = {
        "torch's fused AdamW": (bench.measure, TORCH),
        **{state: (bench.measure, ours(state=state, backend="triton")) for state in states},
        **{f"{placement}, int8": (bench.measure_offloaded, placement) for placement in ("swap", "cpu")},
        **{
            name: (bench.measure, build)
            for name, build in LOW_BIT_PEERS.items()
            if importlib.util.find_spec(name.split()[0])
        },
    }
    rows = []
    for name, (measure, argument) in plans.items():
        try:
            rows.append(
                {"optimizer": name, **(measure(argument) if time.monotonic() < deadline else {"ms": "no time"})}
            )
        except KeyboardInterrupt:
            break
        except Exception as error:  # one contender's failure must not cost the table
            rows.append({"optimizer": name, "ms": f"failed: {error!r:.200}"})
    print(torch.cuda.get_device_name() if bench.on_gpu else "A rehearsal: these figures mean nothing.")
    report("gpu", rows, keep=bench.on_gpu)


if __name__ == "__main__":
    main()
