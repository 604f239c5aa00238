"""`gradients="offload"`: each gradient is added into a sum on the host as it appears, and the step takes the sums."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.formats.stored import Stored
from leanadam.gradients.taking import Taking
from leanadam.options.groups import GroupOptions, Member
from leanadam.placement.sums import Sum, Sums
from leanadam.tensors.shards import local
from leanadam.tensors.subclasses import plain


class Offload(Taking):
    def __init__(self, stepper: Any) -> None:
        super().__init__(stepper)
        dtype = torch.float32 if self.settings["accumulate_in"] == "fp32" else torch.bfloat16
        self._placement = stepper.placement
        self._sums = Sums(self._placement, dtype, stepper.backends)
        self._by_param: dict[Tensor, Sum] = {}
        self._current: dict[Tensor, Tensor] = {}
        self.grad_of = self._current.get

    def taken(self) -> Collection[Tensor]:
        return self._current

    def gather(self, optimizer: torch.optim.Optimizer) -> None:
        super().gather(optimizer)
        self._sums.finish()
        self._placement.claim()

    def end_step(self, options: Mapping[int, GroupOptions]) -> None:
        for param in list(self._current):
            self._by_param[param].clear()
        self._current.clear()

    def forget_taken(self, params: Sequence[Tensor]) -> None:
        self._sums.finish()
        for param in params:
            self._by_param[param].clear()
            del self._current[param]
        if not self._current:
            self._stepper.clipping.forget()

    def evict(self) -> None:
        self._sums.evict()

    def nbytes(self) -> int:
        return self._sums.nbytes()

    def forecast_bytes(self, states: Sequence[Stored]) -> int:
        return self._sums.forecast_bytes(states)

    def _end_pass(self) -> None:
        self._sums.finish()

    def _prepare(self, trainable: Sequence[Member]) -> None:
        shards = {member.param: local(member.param) for member in trainable}
        self._by_param = {
            param: each
            for param, each in self._by_param.items()
            if (each.fits(shards[param]) if param in shards else param in self._current)
        }
        new = [param for param in shards if param not in self._by_param]
        self._by_param.update(zip(new, self._sums.allocate([shards[param] for param in new]), strict=True))

    def _take(self, member: Member, grad: Tensor) -> None:
        param, grad = member.param, plain(local(grad, like=member.param))
        if not (param in self._by_param and self._by_param[param].fits(grad)):  # the model has moved
            self._prepare(list(self._members.values()))
        self._by_param[param].add(grad)
        self._current[param] = self._by_param[param].values
