"""`gradients="offload"`: each gradient is added into a sum on the host as it appears, and the step takes the sums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from leanadam.gradients.sums import HostSums
from leanadam.gradients.taking import TakingStepper
from leanadam.placement import Need
from leanadam.roster import Groups
from leanadam.settings import StepSettings
from leanadam.sharding import local
from leanadam.slots import Member, State
from leanadam.subclasses import plain


class OffloadingStepper(TakingStepper):
    def __init__(self, settings: StepSettings) -> None:
        super().__init__(settings)
        self._sums = HostSums(settings.sum_dtype, settings.placement.buffer_bytes, self.placement.traffic)
        self._grad_of = self._sums.current.get
        self.slots.grad_dtype = settings.sum_dtype

    def taken(self) -> Collection[Tensor]:
        return self._sums.current

    def clip_next_step(self, groups: Groups, max_norm: float) -> float:
        self._gather(groups, self._state)
        return super().clip_next_step(groups, max_norm)

    def step(self, groups: Groups, state: State) -> None:
        self._gather(groups, state)
        super().step(groups, state)
        self.placement.traffic.to_device_bytes += sum(
            sums.nbytes
            for param, sums in self._sums.current.items()
            if self.placement.updates_on(param.device).type != "cpu"
        )
        self._sums.current.clear()

    def forget_taken(self, params: Sequence[Tensor]) -> None:
        self._sums.finish()
        for param in params:
            del self._sums.current[param]
        if not self._sums.current:
            self._pending_clip = None

    def gradient_bytes(self) -> int:
        return self._sums.nbytes()

    def forecast_gradient_bytes(self, needs: Sequence[Need]) -> int:
        sizes = defaultdict(list)
        for need in needs:
            sizes[need.device].append(need.layout.size * need.dtype.itemsize)
        sums = sum(need.layout.size * self._sums.dtype_for(need.dtype).itemsize for need in needs)
        return sums + sum(self._sums.ring_bytes(each) for device, each in sizes.items() if device.type != "cpu")

    def _gather(self, groups: Groups, state: State) -> None:
        self.watch(groups, state)
        self.take_the_rest()
        self._sums.finish()

    def _prepare(self, trainable: Sequence[Member]) -> None:
        shards = {member.param: local(member.param) for member in trainable}
        self._sums.allocate(shards, go_back=self.placement.updates_on(torch.device("meta")).type != "cpu")

    def _take(self, member: Member, grad: Tensor) -> None:
        grad = plain(local(grad, like=member.param))
        if not self._sums.has_room_for(member.param, grad):  # the model has moved
            self._prepare(list(self._members.values()))
        self._sums.add(member.param, grad)
