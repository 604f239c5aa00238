"""The keeper of a gradient that has been applied and freed. All that is left of it is its 2-norm."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from leanadam.gradients.stand_in import Factor, Taken
from leanadam.options.settings import NO_CLIPPING

SECOND_GRADIENT = (
    "got a second gradient before step(), and gradients='release' can't accumulate or replace one: use 'offload'. "
    "Reentrant checkpointing does this to shared weights: pass it use_reentrant=False."
)


class Verdicts:
    """What the keepers of one optimizer's gradients share."""

    def __init__(self) -> None:
        self.has_refused = False
        self._harmless: tuple[Callable[[], Tensor | None], int] = lambda: None, 0

    def changes_nothing(self, factor: Factor) -> bool:
        """Trainers get the norm by clipping to infinity, which multiplies by one, or by NaN if the norm isn't finite.

        Every gradient gets the same tensor, so the host waits for it once.
        """
        if not isinstance(factor, Tensor):
            return factor == 1
        version = 0 if factor.is_inference() else factor._version
        if self._harmless[0]() is not factor or self._harmless[1] != version:
            if (number := float(factor)) != 1 and not math.isnan(number):
                return False
            self._harmless = weakref.ref(factor), version
        return True


class Released(Taken):
    def __init__(self, grad: Tensor, squares: Tensor, label: str, verdicts: Verdicts) -> None:
        super().__init__(grad)
        self.squares, self._label, self._verdicts = squares, label, verdicts

    def fetch(self, device: torch.device) -> Tensor:
        """Programs that log their gradients go on running, and any way to the 2-norm or to finiteness is right."""
        warnings.warn(
            "A gradient was read after gradients='release' had freed it. Only its 2-norm is known, so every element "
            "reads as its root mean square. To see the values, use Tensor.register_hook or gradients='offload'.",
            RuntimeWarning,
            stacklevel=2,
        )
        mean = (self.squares[0, 0] / max(self.shape.numel(), 1)).sqrt()
        return mean.to(self.dtype).to(device).expand(self.shape)

    def replace(self, values: Tensor) -> None:
        self.before_mutation()

    def norm(self, order: float) -> Tensor | None:
        return self.squares[0, 0].sqrt() if order == 2 else None

    def scale(self, factor: Factor, may_clip: bool) -> None:
        if not self._verdicts.changes_nothing(factor):
            self._refuse(NO_CLIPPING if may_clip else "gradients='release' can't scale gradients: use 'offload'.")

    def add(self, grad: Tensor) -> None:
        self._refuse(f"{self._label} {SECOND_GRADIENT}")

    def zero(self) -> None:
        self.before_mutation()

    @classmethod
    def are_finite(cls, keepers: Sequence[Released]) -> bool:
        keepers[0]._refuse("gradients='release' can't work with a GradScaler: train in bf16, or use 'offload'.")

    def before_mutation(self) -> None:
        self._refuse(
            f"gradients='release' has freed the gradient of {self._label}, so it can't be edited, averaged as DDP does "
            "it, or added into another tensor: use 'offload', or edit it in a Tensor.register_hook. Another optimizer "
            "can't use it either: delete this one, or its trainer, first."
        )

    def _refuse(self, message: str) -> NoReturn:
        self._verdicts.has_refused = True
        raise RuntimeError(message)
