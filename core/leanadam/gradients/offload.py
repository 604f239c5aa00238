"""`gradients="offload"`: each gradient is added into a sum on the host as it appears, and the step takes the sums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.formats.stored import Stored
from leanadam.gradients.sums import HostSums
from leanadam.gradients.taking import Taking
from leanadam.options.groups import GroupOptions, Member
from leanadam.tensors.shards import local
from leanadam.tensors.subclasses import plain


class Offload(Taking):
    def __init__(self, stepper: Any) -> None:
        super().__init__(stepper)
        dtype = torch.float32 if self.settings["accumulate_in"] == "fp32" else torch.bfloat16
        self._placement = stepper.placement
        self._sums = HostSums(dtype, self.settings["buffer_bytes"], self._placement.traffic)
        self.grad_of = self._sums.current.get

    def taken(self) -> Collection[Tensor]:
        return self._sums.current

    def gather(self, optimizer: torch.optim.Optimizer) -> None:
        super().gather(optimizer)
        self._sums.finish()

    def end_step(self, options: Mapping[int, GroupOptions]) -> None:
        self._placement.traffic.to_device_bytes += sum(
            sums.nbytes
            for param, sums in self._sums.current.items()
            if self._placement.updates_on(param.device).type != "cpu"
        )
        self._sums.current.clear()

    def forget_taken(self, params: Sequence[Tensor]) -> None:
        self._sums.finish()
        for param in params:
            del self._sums.current[param]
        if not self._sums.current:
            self._stepper.clipping.forget()

    def nbytes(self) -> int:
        return self._sums.nbytes()

    def forecast_bytes(self, states: Sequence[Stored]) -> int:
        sizes = defaultdict(list)
        for state in states:
            sizes[state.device].append(state.layout.size * state.dtype.itemsize)
        sums = sum(state.layout.size * self._sums.dtype_for(state.dtype).itemsize for state in states)
        return sums + sum(self._sums.ring_bytes(each) for device, each in sizes.items() if device.type != "cpu")

    def _end_pass(self) -> None:
        self._sums.let_go()

    def _prepare(self, trainable: Sequence[Member]) -> None:
        shards = {member.param: local(member.param) for member in trainable}
        self._sums.allocate(shards, go_back=self._placement.updates_on(torch.device("meta")).type != "cpu")

    def _take(self, member: Member, grad: Tensor) -> None:
        grad = plain(local(grad, like=member.param))
        if not self._sums.has_room_for(member.param, grad):  # the model has moved
            self._prepare(list(self._members.values()))
        self._sums.add(member.param, grad)
