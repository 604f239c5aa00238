"""The little that the placements need of an accelerator, over `torch.get_device_module`: CUDA, ROCm, XPU and NPU.

A device with no streams, such as MPS, gets lanes that do nothing and copies that are synchronous.
"""

from __future__ import annotations

import contextlib
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from leanadam.backends.scratch import free_bytes


class Lane:
    """A stream. Its marks are events."""

    def __init__(self, module: Any, stream: Any) -> None:
        self._module, self._stream = module, stream

    def running(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = contextlib.nullcontext()
        return context if self._stream is None else self._module.stream(self._stream)

    def mark(self) -> Any:
        """The point after all that has been queued here so far."""
        return None if self._stream is None else self._stream.record_event()

    def wait_for(self, mark: Any) -> None:
        if mark is not None:
            self._stream.wait_event(mark)


@dataclass
class Traffic:
    """Running totals of one optimizer."""

    to_device_bytes: int = 0
    to_host_bytes: int = 0
    waited_seconds: float = 0.0
    """That the host has stood waiting for copies, and so for whatever they were queued behind."""


class Usage(NamedTuple):
    """Of a device's memory, by this process's tensors."""

    available: int
    """What they take now, and all that is free."""
    peak: int
    failures: int
    """How often it has run out."""


class Device:
    def __init__(self, device: torch.device, traffic: Traffic) -> None:
        self.device, self.traffic = device, traffic
        self.module: Any = torch.get_device_module(device)
        self.has_streams = hasattr(self.module, "Stream")
        self.upload, self.download, self.adding = (
            Lane(self.module, self.module.Stream(device) if self.has_streams else None) for _ in range(3)
        )

    def compute(self) -> Lane:
        """The caller's current stream, on which gradients were made and weights will next be read."""
        return Lane(self.module, self.module.current_stream(self.device) if self.has_streams else None)

    def host_wait_for(self, mark: Any) -> None:
        if mark is not None:
            start = time.perf_counter()
            mark.synchronize()
            self.traffic.waited_seconds += time.perf_counter() - start

    def drain(self) -> None:
        """Returns when no copy is under way, so that host memory is valid and any buffer may be freed."""
        self.host_wait_for(self.upload.mark())
        self.host_wait_for(self.download.mark())

    def usage(self) -> Usage | None:
        if (free := self.free_bytes()) is None:
            return None
        stats = self.module.memory_stats(self.device)
        return Usage(
            free + stats["allocated_bytes.all.current"], stats["allocated_bytes.all.peak"], stats.get("num_ooms", 0)
        )

    def free_bytes(self) -> int | None:
        return free_bytes(self.device)
