"""State on its parameter's device. The other placements start from this one, and come down to it for CPU parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.backends import Scalars, Work
from leanadam.backends.scratch import MOST_SCRATCH
from leanadam.formats.coding import Coding
from leanadam.formats.stored import Stored
from leanadam.options.keywords import Settings
from leanadam.placement.conveyor import Cargo, Conveyor, loads_of
from leanadam.placement.device import Device, Traffic
from leanadam.placement.pools import Pool, ReusedPool
from leanadam.placement.ring import DEPTH, device_capacity
from leanadam.placement.updater import Updater
from leanadam.tensors.specs import TensorSpec
from leanadam.weights import STOCHASTIC, WeightMode

CPU = torch.device("cpu")


class Placement:
    automatic_weights: WeightMode = STOCHASTIC
    scratch_budget = MOST_SCRATCH
    """The most device memory that the backend may take during a step."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.traffic = Traffic()
        self._is_parked = False
        self._parking = ReusedPool()
        self._conveyors: dict[torch.device, Conveyor] = {}

    # Where state rests.

    def refuse(self, coding: Coding) -> None:
        """Raises if such state can't be placed."""

    def share_out(self, states: Sequence[Stored], others: Iterable[Stored] = ()) -> list[Stored]:
        """`states`, with `is_resident` set on those that are to stay on the device beside the resident `others`."""
        return list(states)

    def review(self, params: Iterable[Tensor], after_backward: bool) -> bool:
        """Whether it has just changed its mind about that."""
        return False

    def start_afresh(self) -> None:
        """All state is about to be replaced by a checkpoint's."""

    def park(self, is_parked: bool) -> None:
        """Whether what belongs on the device is to rest on the host for now, as after `offload_states()`."""
        self._is_parked = is_parked

    def tier(self, spec: TensorSpec, state: Stored) -> str:
        """Where one of a parameter's tensors rests: "device", "host" or "disk"."""
        return "host" if self._parks(spec, state) else self._usual_tier(spec, state)

    def claim(self) -> None:
        """Makes the state safe to read and write, which it isn't while it is being copied, or after a fork."""
        for conveyor in self._conveyors.values():
            conveyor.drain()

    def reserve(self, states: Sequence[Stored]) -> None:
        """Checks that there is room for the tensors that these lack, which `allocate` is about to be asked for."""
        for conveyor in self._conveyors.values():
            conveyor.forget()
        if parked := [pair for pair in lacking(states) if self._pool_for(*pair) is self._parking]:
            sizes = [spec.nbytes(state.layout) for spec, state in parked]
            self._parking.reserve(sizes, self.conveyor(parked[0][1].device).device)

    def allocate(self, state: Stored) -> dict[str, Any]:
        """Its tensors, with zeros for those that it lacks."""
        return {
            spec.name: state.tensors[spec.name] if spec.name in state.tensors else self._zeros(spec, state)
            for spec in state.coding.specs
        }

    def holds(self, tensor: Tensor, spec: TensorSpec, state: Stored) -> bool:
        """Whether `tensor` can stay where it is, as one of `state`'s."""
        pool = self._pool_for(spec, state)
        return tensor.device == self._home(spec, state) and tensor.is_contiguous() and (not pool or pool.owns(tensor))

    # How it meets the backend.

    def updates_on(self, device: torch.device) -> torch.device:
        return device

    def step(
        self, updater: Updater, scalars: Scalars, device: torch.device, works: Sequence[Work], stepped: list[int]
    ) -> None:
        """If it raises, it has finished each parameter that was begun, and added the stepped rows to `stepped`."""
        updater.begin(scalars)
        try:
            self.update(updater, device, works)
        except BaseException:
            stepped += updater.finish(works)
            raise

    def update(self, updater: Updater, device: torch.device, works: Sequence[Work]) -> None:
        """Steps parameters that are all on `device`. If it raises, each tile that has stepped is back home."""
        may_bring_gradients = self._settings["gradients"] == "offload"
        if device.type == "cpu" or not (may_bring_gradients or self._swaps(works)):
            updater.update(works, repeats=True)
            return
        is_only_read = updater.rule.stage == "propose"
        cargo = [self._cargo(work.state, work.grad if work.grad.is_cpu else None, is_only_read) for work in works]
        pairs = list(zip(works, cargo, strict=True))
        if resident := [work for work, each in pairs if not each]:
            updater.update(resident, repeats=not may_bring_gradients)
        if len(resident) < len(works):
            self.conveyor(device).update(updater, [work for work, each in pairs if each], list(filter(None, cargo)))

    def end_step(self) -> None:
        """Returns when the last copy has landed."""
        for conveyor in self._conveyors.values():
            conveyor.end_step()

    def prefetch(self) -> None:
        """A hint that a step like the last is coming."""
        for conveyor in self._conveyors.values():
            conveyor.prefetch()

    def evict(self) -> None:
        """Frees the device buffers that `update` keeps for its next call."""
        for conveyor in self._conveyors.values():
            conveyor.evict()

    def release_cached_memory(self) -> None:
        """Gives what has been freed back to the driver, where other libraries and processes can have it."""
        for conveyor in self._conveyors.values():
            conveyor.device.module.empty_cache()

    def conveyor(self, device: torch.device) -> Conveyor:
        if device not in self._conveyors:
            self._conveyors[device] = Conveyor(Device(device, self.traffic), self._settings)
        return self._conveyors[device]

    # What it keeps beside the state.

    def buffer_bytes(self) -> dict[str, int]:
        """By tier."""
        return {"device": sum(each.size for each in self._conveyors.values()), "host": self._parking.spare_bytes()}

    def forecast_buffer_bytes(self, batches: Sequence[Sequence[Stored]], moves_gradients: bool) -> dict[str, int]:
        """`buffer_bytes` after `update` has had these batches, which are of one accelerator, and one backward pass.

        Unless it `moves_gradients`, they are on the host already.
        """
        capacity, sizes = device_capacity(self._settings, None), []
        for states in batches:
            cargo = [self._cargo(each, None if moves_gradients else self._like_sum(each)) for each in states]
            sizes += [load.size for load in loads_of(list(filter(None, cargo)), capacity)]
        return {"device": min(len(sizes), DEPTH) * max(sizes, default=0)}

    def _like_sum(self, state: Stored) -> Tensor:
        narrows = state.dtype is torch.float32 and self._settings["accumulate_in"] == "bf16"
        return torch.empty(0, dtype=torch.bfloat16 if narrows else state.dtype, device=CPU)

    def _usual_tier(self, spec: TensorSpec, state: Stored) -> str:
        return "host" if state.device.type == "cpu" else "device"

    def _parks(self, spec: TensorSpec, state: Stored) -> bool:
        return self._is_parked and self._usual_tier(spec, state) == "device"

    def _pool_for(self, spec: TensorSpec, state: Stored) -> Pool | None:
        """Pages are in none, since their sizes are not known in advance."""
        return self._parking if self._parks(spec, state) and state.layout.size and not spec.resizes else None

    def _swaps(self, works: Sequence[Work]) -> bool:
        return False

    def _cargo(self, state: Stored, grad: Tensor | None, is_only_read: bool = False) -> Cargo | None:
        specs = [spec for spec in state.coding.specs if self._usual_tier(spec, state) == "host"]
        return Cargo(state, specs, grad, is_only_read) if specs or grad is not None else None

    def _home(self, spec: TensorSpec, state: Stored) -> torch.device:
        return state.device if self.tier(spec, state) == "device" else CPU

    def _zeros(self, spec: TensorSpec, state: Stored) -> Any:
        pool = self._pool_for(spec, state)
        return pool.take(spec, state.layout) if pool else spec.zeros(state.layout, self._home(spec, state))


def lacking(states: Iterable[Stored]) -> Iterator[tuple[TensorSpec, Stored]]:
    return ((spec, state) for state in states for spec in state.coding.specs if spec.name not in state.tensors)
