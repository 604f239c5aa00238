"""The callback that puts the figures of `optimizer.health()` into Lightning's loggers."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import leanadam
from leanadam_lightning.callback import Callback

_log = logging.getLogger("leanadam_lightning")


class HealthLogger(Callback):
    """Logs `leanadam/skipped_steps` and the other figures every `log_every_n_steps`, and warns of any advice.

    `configure_optimizers` adds it when it is given `monitor=True`. A second optimizer logs under `leanadam/1/`.
    """

    def __init__(self) -> None:
        self._step_at_start = self._overflows = 0
        self._advised: Counter[int] = Counter()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._step_at_start = trainer.global_step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step == self._step_at_start:
            return
        # DeepSpeed skips a step without asking the optimizer, of which it takes only one.
        self._overflows += any(getattr(each, "overflow", False) for each in trainer.optimizers)
        if not trainer._logger_connector.should_update_logs:
            return
        for number, optimizer in enumerate(_ours(trainer)):
            health, prefix = optimizer.health(), f"leanadam/{number}/" if number else "leanadam/"
            metrics = health.metrics() | {"skipped_steps": float(health.skipped_steps + self._overflows)}
            pl_module.log_dict({prefix + name: value for name, value in metrics.items()}, batch_size=1)
            if len(health.advice) > self._advised[number] and trainer.is_global_zero:
                self._advised[number] = len(health.advice)
                _log.warning("leanadam, at step %d: %s", trainer.global_step, " ".join(health.advice))


def add_health_logger(trainer: Any) -> None:
    """Ahead of the callbacks that may watch its figures."""
    callbacks = getattr(trainer, "callbacks", None)  # Fabric has none
    if isinstance(callbacks, list) and not any(isinstance(each, HealthLogger) for each in callbacks):
        callbacks.insert(0, HealthLogger())


def _ours(trainer: Any) -> Iterator[leanadam.Optimizer]:
    for each in trainer.optimizers:
        inner = getattr(each, "optimizer", None) or getattr(each, "optim", each)  # of DeepSpeed's or torch's ZeRO
        if isinstance(inner, leanadam.Optimizer):
            yield inner
