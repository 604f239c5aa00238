"""`gradients="offload"`: each gradient is added into a sum on the host as it appears, and the step takes the sums."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanadam.backends.norms import total_norm
from leanadam.formats.stored import Stored
from leanadam.gradients.hooks import Hook
from leanadam.gradients.keep import Step
from leanadam.gradients.offloaded import Offloaded
from leanadam.gradients.passes import Passes, is_in_backward
from leanadam.gradients.stand_in import Factor, keeper_of
from leanadam.gradients.taking import Taking
from leanadam.options.groups import GroupOptions, Member
from leanadam.placement.sums import Sum, Sums
from leanadam.tensors.shards import local


class _Room(NamedTuple):
    """A sum is used again, unless a program still holds the gradient that was in it."""

    sum: Sum
    keeper: Callable[[], Offloaded | None] = lambda: None


class Offload(Taking):
    def __init__(self, step: Step) -> None:
        super().__init__(step)
        dtype = torch.float32 if step.settings["accumulate_in"] == "fp32" else torch.bfloat16
        self._sums, self._copying = Sums(step.placement, dtype, step.backends), Passes()
        self._rooms: weakref.WeakKeyDictionary[Hook, list[_Room]] = weakref.WeakKeyDictionary()

    def grad_of(self, param: Tensor) -> Tensor | None:
        keeper = _unspent(param)
        return keeper.values if keeper else None

    def gather(self) -> None:
        self._drop_spent(only_own=True)  # what another optimizer has stepped with is still new to this one
        super().gather()
        self._sums.finish()

    def scales(self, params: Sequence[Tensor]) -> list[float] | None:
        keepers = _keepers(params)
        return _on_host([each.factor for each in keepers]) if any(each.is_scaled for each in keepers) else None

    def squares(self, params: Sequence[Tensor]) -> Tensor:
        return self._squares(params, self.scales(params))

    def norm_before_clipping(self, params: Sequence[Tensor]) -> float | None:
        earlier = [each.factor_before_clipping for each in _keepers(params) if each.factor_before_clipping is not None]
        if not params or len(earlier) < len(params):
            return None
        squares = self._squares(params, _on_host(earlier))
        norm = total_norm(squares, params, self._step.settings["process_group"])
        # Clipping by a norm that isn't finite multiplies by zero or NaN. Any other factor was not clipping.
        return norm if math.isfinite(norm) or not all(abs(each) > 0 for each in self.scales(params) or ()) else None

    def end_step(self, options: Mapping[int, GroupOptions]) -> None:
        for keeper in _keepers([member.param for member in self._hooked()]):
            keeper.is_spent = True

    def evict(self) -> None:
        self._sums.evict()
        for keeper in filter(None, (room.keeper() for rooms in self._rooms.values() for room in rooms)):
            keeper.evict()

    def nbytes(self) -> int:
        return self._sums.nbytes()

    def forecast_bytes(self, states: Sequence[Stored]) -> int:
        return self._sums.forecast_bytes(states)

    def _squares(self, params: Sequence[Tensor], scales: list[float] | None) -> Tensor:
        if not params:
            return torch.zeros(0, 2, dtype=torch.float64, device="cpu")
        squares = self._sums.squares([each.sum for each in _keepers(params)])
        if scales is None or all(each == 1 for each in scales):
            return squares
        return squares.cpu().double() * torch.tensor(
            [[each * each, 1] for each in scales], dtype=torch.float64, device="cpu"
        )

    def _begin_pass(self) -> None:
        self._drop_spent(only_own=False)

    def _drop_spent(self, only_own: bool) -> None:
        """So a program that never calls `zero_grad` starts each step afresh."""
        for member in self._hooked():
            keeper = keeper_of(member.param.grad)
            if isinstance(keeper, Offloaded) and keeper.is_spent and (keeper.sums is self._sums or not only_own):
                member.param.grad = None

    def _prepare(self, trainable: Sequence[Member]) -> None:
        shards = {hook: local(each.param) for each in trainable if (hook := self._hooks.of(each.param))}
        for hook, shard in shards.items():
            self._rooms[hook] = [room for room in self._rooms.get(hook, ()) if room.sum.fits(shard)]
        homeless = [hook for hook in shards if not self._rooms[hook]]
        for hook, own in zip(homeless, self._sums.allocate([shards[hook] for hook in homeless]), strict=True):
            self._rooms[hook].append(_Room(own))

    def _has_taken(self, hook: Hook, param: Tensor) -> bool:
        if (grad := param.grad) is None or (grad.requires_grad and is_in_backward()):  # its graph is wanted
            return True
        keeper = keeper_of(grad)
        return keeper is not None and any(room.keeper() is keeper for room in self._rooms.get(hook, ()))

    def _take(self, hook: Hook, member: Member, grad: Tensor) -> None:
        part = local(grad)
        if not any(room.sum.fits(part) for room in self._rooms.get(hook, ())):  # the model has moved
            self._prepare([each for each in self._hooked() if each.param.requires_grad or each.param is member.param])
        taken = [room for room in self._rooms[hook] if room.keeper()]
        free = next((room.sum for room in self._rooms[hook] if not room.keeper()), None)
        keeper = Offloaded(part, free or self._sums.allocate([local(member.param)])[0], self._sums, self._copying)
        self._rooms[hook] = [*taken, _Room(keeper.sum, weakref.ref(keeper))]
        keeper.add(part)
        member.param.grad = keeper.standing_in_for(grad)


def _unspent(param: Tensor) -> Offloaded | None:
    return keeper if isinstance(keeper := keeper_of(param.grad), Offloaded) and not keeper.is_spent else None


def _keepers(params: Sequence[Tensor]) -> list[Offloaded]:
    return list(filter(None, map(_unspent, params)))


def _on_host(factors: Sequence[Factor]) -> list[float]:
    """With one wait for each device."""
    numbers = [0.0 if isinstance(each, Tensor) else float(each) for each in factors]
    tensors = {place: each for place, each in enumerate(factors) if isinstance(each, Tensor)}
    for device in {each.device for each in tensors.values()}:
        own = {place: each for place, each in tensors.items() if each.device == device}
        for place, number in zip(own, torch.stack(list(own.values())).tolist(), strict=True):
            numbers[place] = number
    return numbers
