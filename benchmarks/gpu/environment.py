"""What the machine is, whether leanadam's kernels run on it, and how fast it can copy."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import leanadam
from benchmarks import results
from benchmarks.gpu.checkout import admit_peers
from benchmarks.gpu.machine import Machine, Missing, seconds_of
from benchmarks.gpu.optimizers import OFFLOAD_MODES


def describe(machine: Machine, what: str) -> Iterator[dict[str, Any]]:
    if machine.is_real and not torch.cuda.is_available():
        raise Missing("torch finds no GPU.")
    admit_peers()
    gpu = torch.cuda.get_device_properties(0)
    memory = dict(re.findall(r"(\w+):\s*(\d+)", Path("/proc/meminfo").read_text()))
    yield {
        "GPU": gpu.name,
        "compute capability": f"{gpu.major}.{gpu.minor}",
        "GPU memory, GB": gpu.total_memory / 1e9,
        "host memory available, GB": int(memory["MemAvailable"]) * 1024 / 1e9,
        "CUDA or HIP": torch.version.cuda or torch.version.hip or "none",
        **results.environment(),
        "leanadam": leanadam.__version__,
    }


def first_steps(machine: Machine, what: str) -> Iterator[dict[str, Any]]:
    """A kernel that can't be compiled shows here, with its reason in the log."""
    for place, mode in (("GPU", "device, keep"), ("host", "cpu, keep")):
        param = torch.ones(64, 512, dtype=torch.bfloat16, device=machine.device, requires_grad=True)
        param.grad = torch.ones_like(param)
        optimizer = OFFLOAD_MODES[mode].build([param], machine, lr=0.25, weight_decay=0)
        seconds = seconds_of(optimizer.step)
        yield {
            f"backend on the {place}": optimizer.memory().tensors[0].backend,
            f"first step on the {place}, s": seconds,
        }
        OFFLOAD_MODES[mode].check_backend(optimizer, machine)
        torch.testing.assert_close(param.detach(), torch.full_like(param, 0.75))


def bandwidths(machine: Machine, what: str) -> Iterator[dict[str, Any]]:
    """The floors under the other sections' times. The host's memory is pinned."""
    size = 2**29 if machine.is_real else 2**10
    near = [torch.randint(256, (size,), dtype=torch.uint8, device=machine.device) for _ in range(2)]
    far = [torch.ones(size, dtype=torch.uint8, pin_memory=machine.is_real) for _ in range(2)]
    side = torch.cuda.Stream()

    def both_ways() -> None:
        near[0].copy_(far[0], non_blocking=True)
        with torch.cuda.stream(side):
            far[1].copy_(near[1], non_blocking=True)

    copies: dict[str, tuple[int, Callable[[], object]]] = {
        "within the GPU, read and written": (2 * size, lambda: near[0].copy_(near[1])),
        "to the GPU": (size, lambda: near[0].copy_(far[0], non_blocking=True)),
        "to the host": (size, lambda: far[0].copy_(near[0], non_blocking=True)),
        "each way, both at once": (size, both_ways),
        "within the host, read and written": (2 * size, lambda: far[0].copy_(far[1])),
    }
    for name, (moved, copy) in copies.items():
        yield {f"GB/s {name}": moved / 1e9 / statistics.median(seconds_of(copy) for _ in range(9))}
