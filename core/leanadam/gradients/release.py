"""`gradients="release"`: each parameter is updated as soon as its gradient appears (after LOMO, Lv et al., 2023)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.backends.norms import local_sums, total_norm
from leanadam.gradients.taking import Taking
from leanadam.options.groups import GroupOptions, Member
from leanadam.options.settings import NO_CLIPPING


class Release(Taking):
    steps_early = True

    def __init__(self, stepper: Any) -> None:
        super().__init__(stepper)
        self._squares: dict[Tensor, Tensor] = {}
        """The sums behind the norm, of the parameters that have been updated since the last `step`."""
        self._used: dict[int, GroupOptions] = {}

    def taken(self) -> Collection[Tensor]:
        return self._squares

    def norm_of_spent(self, optimizer: torch.optim.Optimizer, limit: float) -> float:
        """Trainers ask with an infinite limit, to log the norm."""
        if limit != math.inf:
            raise RuntimeError(NO_CLIPPING)
        self.gather(optimizer)
        params = [param for param in self._members if param in self._squares]  # in the same order on every rank
        sums = torch.cat([torch.zeros(0, 2, device="cpu"), *(self._squares[param].cpu() for param in params)])
        return total_norm(sums, params, self.settings["process_group"])

    def end_step(self, options: Mapping[int, GroupOptions]) -> None:
        used, self._used = self._used, {}
        self._squares.clear()
        if any(options[number].hyperparameters != each.hyperparameters for number, each in used.items()):
            warnings.warn(
                "A hyperparameter changed between the backward pass and step(), which is too late for this step under "
                "gradients='release': change it before the backward pass.",
                RuntimeWarning,
                stacklevel=2,
            )

    def forget_taken(self, params: Sequence[Tensor]) -> None:
        for param in params:
            del self._squares[param]
        if params:
            warnings.warn(
                f"Gradients were discarded before step(), but gradients='release' has updated {len(params)} parameters "
                "with them already, which can't be taken back.",
                RuntimeWarning,
                stacklevel=2,
            )

    def evict(self) -> None:
        self._squares = {param: squares.cpu() for param, squares in self._squares.items()}

    def _end_pass(self) -> None:
        self._stepper.placement.claim()  # a state dict that is held shares the memory that copies are writing

    def _prepare(self, trainable: Sequence[Member]) -> None:
        self._stepper.allocate(self.optimizer, trainable)

    def _take(self, member: Member, grad: Tensor) -> None:
        if member.param in self._squares:
            raise RuntimeError(
                f"{member.label} got a second gradient before step(), and gradients='release' can't accumulate: use "
                "'offload'. Reentrant checkpointing does this to shared weights: pass it use_reentrant=False."
            )
        squares = local_sums([member.param], [grad], self._stepper.backends, finite_only=False)
        self._used |= self._stepper.step_one(self.optimizer, member)
        self._squares[member.param] = squares
