"""Tells where backward passes begin and end, from within the hooks that they run."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch


def current_pass() -> int:
    """A number that no other backward pass has, or -1 outside any."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return current_pass() != -1


class Passes:
    """A pass that runs inside another, as reentrant checkpointing's do, counts as part of it."""

    def __init__(self) -> None:
        self._ending: Callable[[], object] = lambda: None

    def begin(self, at_end: Callable[[], None]) -> bool:
        """Whether this is the first call of the pass under way. If so, the pass calls `at_end`, unless it raises."""
        if self._ending() is not None or not is_in_backward():
            return False

        def end() -> None:
            self._ending = lambda: None
            at_end()

        self._ending = weakref.ref(end)  # autograd holds it, and drops it with a pass that has raised
        torch.autograd.Variable._execution_engine.queue_callback(end)
        return True
