"""What a row runs on: a GPU, or in a rehearsal the CPU, with the GPU kernels on the tests' emulator."""

from __future__ import annotations

import importlib
import importlib.util
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


class Missing(Exception):
    """Something that a row needs is not on this machine."""


def require(*packages: str) -> None:
    if absent := [name for name in packages if not importlib.util.find_spec(name)]:
        raise Missing(" and ".join(absent))


@dataclass(frozen=True)
class Machine:
    is_real: bool
    device: str
    backend: str
    """The `backend=` that gets the Triton kernels on this device."""
    texts: tuple[Path, ...] = ()
    folder: Path = Path()
    """The files of `--text`, and the folder of `--out`."""

    @staticmethod
    def gpu() -> Machine:
        """Touches no GPU, since a process that has done so can't be forked."""
        return Machine(True, "cuda", "auto")

    @staticmethod
    def rehearsal() -> Machine:
        importlib.import_module("benchmarks.gpu.rehearsal").stand_in_for_a_gpu()
        return Machine(False, "cpu", "triton")

    def begin_row(self) -> None:
        """All the cores, whatever OMP_NUM_THREADS says, since the offload modes compute on the host."""
        torch.set_num_threads(len(os.sched_getaffinity(0)) if self.is_real else 1)

    def backend_for(self, placement: str) -> tuple[str, str]:
        """The `backend=` to pass, and the backend that must then run."""
        return ("native", "native") if placement in ("cpu", "disk") else (self.backend, "triton")


def check_backend(optimizer: Any, expected: str) -> None:
    """leanadam only warns when a kernel is not available, and the figures would be those of its fallback."""
    used = {tensor.backend.split()[0] for tensor in optimizer.memory().tensors}
    if used != {expected}:
        raise AssertionError(f"the update ran on the backends {sorted(used)}, not on {expected} alone")


def seconds_of(action: Callable[[], object]) -> float:
    """From an idle GPU until it is idle again."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start
