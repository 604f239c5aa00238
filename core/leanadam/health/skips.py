"""Counts the steps that were skipped, by the optimizer itself or by a GradScaler."""

from __future__ import annotations

import warnings
import weakref

from torch import Tensor


class Skips:
    def __init__(self) -> None:
        self.calls = 0
        """Of `step()`."""
        self.non_finite = 0
        """Those of them that were skipped."""
        self._by_scaler = 0
        self._offered: weakref.ref[Tensor] | None = None
        """A gradient that a scaler was about to step with, until it does."""

    @property
    def by_scaler(self) -> int:
        return self._by_scaler + (self._offered is not None)

    def count_call(self) -> None:
        self.calls += 1
        self._offered = None

    def count_non_finite(self, reason: str) -> None:
        """Python shows a warning once for each text, so the text changes with each power of ten."""
        self.non_finite += 1
        reached = 10 ** (len(str(self.non_finite)) - 1)
        total = f" It has skipped {reached:,} by now: see optimizer.health()." if reached > 1 else ""
        warnings.warn(f"leanadam skipped a step: {reason}.{total}", RuntimeWarning, stacklevel=2)

    def expect_step(self, grad: Tensor | None) -> None:
        """A scaler is about to step with `grad`, among others. `None` says that the gradients are gone.

        A scaler skips by not calling `step()`. That shows when other gradients come with no call in between.
        """
        if self._offered is not None and (grad is None or self._offered() is not grad):
            self._by_scaler += 1
        self._offered = None if grad is None else weakref.ref(grad)
