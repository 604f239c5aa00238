"""Stands in for a GPU, so that a rehearsal runs the same lines as a real run. Its times and sizes mean nothing."""

from __future__ import annotations

import contextlib
import importlib
import time
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch


class _Event:
    def __init__(self, *, enable_timing: bool) -> None:
        self._recorded: list[float] = []

    def record(self) -> None:
        self._recorded = [time.perf_counter()]

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: _Event) -> float:
        return 1e3 * (end_event._recorded[0] - self._recorded[0])


_PROPERTIES = types.SimpleNamespace(name="the emulator", major=9, minor=0, total_memory=0)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_sleep": lambda cycles: None,
    "get_device_properties": lambda device: _PROPERTIES,
    "max_memory_allocated": lambda: 0,
    "memory_allocated": lambda: 0,
    "reset_peak_memory_stats": lambda: None,
    "stream": contextlib.nullcontext,
    "synchronize": lambda: None,
}


def stand_in_for_a_gpu() -> None:
    """Once, before the rows' processes are forked, which also saves each of them these imports."""
    emulator = importlib.import_module("support.emulator")
    emulator.run_on_cpu_tensors()
    emulator.RECORD.inexact = True
    torch.compiler.set_stance("force_eager")  # torchao would take minutes to compile for the CPU
    importlib.import_module("torch._dynamo")  # which would not know the stand-ins
    for name, function in _FUNCTIONS.items():  # a call must also fit the real function's signature
        setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name), side_effect=function))
    mock.patch.multiple(torch.cuda, Event=_Event, Stream=type("Stream", (), {})).start()
