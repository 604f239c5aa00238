"""The callback behind `log_health`."""

from __future__ import annotations

import logging
import weakref
from typing import Any

from transformers import TrainerCallback

import leanadam

_log = logging.getLogger("leanadam_hf")


class HealthCallback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, needs_monitor: bool) -> None:
        self._needs_monitor = needs_monitor
        self._unmonitored: weakref.WeakSet[leanadam.Optimizer] = weakref.WeakSet()
        self._advised = self._overflows = 0

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """DeepSpeed skips a step without asking the optimizer."""
        self._overflows += bool(getattr(getattr(given["optimizer"], "optimizer", None), "overflow", False))

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        logs, optimizer = given["logs"], given["optimizer"]
        while optimizer is not None and not isinstance(optimizer, leanadam.Optimizer):  # accelerate's and DeepSpeed's
            optimizer = getattr(optimizer, "optimizer", None)
        if optimizer is None or optimizer in self._unmonitored or not logs.keys() & {"loss", "train_loss"}:
            return
        health = optimizer.health()
        if self._needs_monitor and health.monitored_steps is None:
            self._unmonitored.add(optimizer)
            return
        metrics = {f"leanadam/{name}": value for name, value in health.metrics().items()}
        metrics["leanadam/skipped_steps"] += self._overflows
        state.log_history[-1].update(metrics)  # the Trainer has made its copy already
        if "loss" in logs:  # the last logs are also what `train()` returns
            logs.update(metrics)
        if len(health.advice) > self._advised and state.is_world_process_zero:
            self._advised = len(health.advice)
            _log.warning("leanadam, at step %d: %s", state.global_step, " ".join(health.advice))
