"""Puts the figures of `optimizer.health()` into the Trainer's logs. Importing this imports no framework."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


def log_health(trainer: Any) -> None:
    """Adds `leanadam/skipped_steps` and the other figures to the Trainer's logs, and warns of any advice.

    After `register()`, this is automatic for an optimizer with `monitor=True`.
    """
    _attach(trainer, needs_monitor=False)


@contextlib.contextmanager
def logged_if_monitored(trainer: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if callback := _attach(trainer, needs_monitor=True):
            undo.callback(trainer.pop_callback, callback)
        yield


def _attach(trainer: Any, needs_monitor: bool) -> Any:
    """It goes first, since the reporting callbacks see only what is in the logs when their turn comes."""
    from leanadam_hf.health_callback import HealthCallback

    callbacks = trainer.callback_handler.callbacks
    if any(isinstance(each, HealthCallback) for each in callbacks):
        return None
    callbacks.insert(0, HealthCallback(needs_monitor))
    return callbacks[0]
