"""Runs a row in a process of its own, so that a crash, a hang or leaked memory costs no other row."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
import typing
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

from benchmarks.gpu.machine import Machine, Missing
from benchmarks.gpu.plan import Row
from benchmarks.gpu.record import Result


def run(row: Row, machine: Machine, log: Path, seconds_left: float) -> Result:
    """Keeps the figures that the row had yielded, however it ends."""
    context = multiprocessing.get_context("fork")  # which saves importing torch for each row
    messages, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(row, machine, log, sender))
    result, start, limit = Result.of(row, ""), time.monotonic(), min(row.seconds, seconds_left)
    process.start()
    group = typing.cast(int, process.pid)  # which the process makes for itself
    try:
        while not result.outcome:
            if messages.poll():
                figures, result.outcome, result.detail = messages.recv()
                result.figures |= figures
            elif not process.is_alive() and not messages.poll():
                result.outcome, result.detail = "failed", f"its process died with status {process.exitcode}"
            elif time.monotonic() - start > limit:
                result.outcome = "failed" if limit == row.seconds else "no time"
                result.detail = f"it was stopped after {limit:.0f} seconds"
            else:
                wait([messages], timeout=0.2)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)  # with pytest, or a compiler's workers
        process.kill()
        process.join()
    result.seconds = time.monotonic() - start
    return result


def _work(row: Row, machine: Machine, log: Path, sender: Connection) -> None:
    os.setpgid(0, 0)
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    print(f"\n===== {row.title}", flush=True)
    outcome, detail = "ok", ""
    try:
        machine.begin_row()
        module, function = row.function.split(".")
        for figures in getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)(machine, **row.labels):
            sender.send((figures, "", ""))
    except Missing as error:
        outcome, detail = "missing", str(error)
    except Exception as error:
        traceback.print_exc()
        outcome = "out of memory" if isinstance(error, torch.OutOfMemoryError | MemoryError) else "failed"
        detail = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send(({}, outcome, detail))
