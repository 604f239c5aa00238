"""State on its parameter's device. The other placements start from this one, and come down to it for CPU parameters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.backends import Backend, Work
from leanadam.layout import Layout, TensorSpec, Tile
from leanadam.placement.device import Traffic
from leanadam.placement.settings import Settings
from leanadam.plans import Plan
from leanadam.stored import TILE, Stored
from leanadam.strided import copy_to_range
from leanadam.weights import STOCHASTIC, WeightMode

CPU = torch.device("cpu")

_UPLOAD = 2**21  # elements of a gradient that come back from the host at a time
_BATCH = 100  # tensors a call: few enough that their descriptions stay in cache, and die before a garbage collection


class Need(NamedTuple):
    """The state of one parameter, before it exists."""

    plan: Plan
    layout: Layout
    device: torch.device
    dtype: torch.dtype
    """Both are the parameter's."""


class Placement:
    automatic_weights: WeightMode = STOCHASTIC

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.traffic = Traffic()

    def refuse(self, plan: Plan) -> None:
        """Raises if such state can't be placed."""

    def tier(self, spec: TensorSpec, device: torch.device) -> str:
        """Where a tensor of a parameter on `device` rests: "device", "host" or "disk"."""
        return "host" if device.type == "cpu" else "device"

    def updates_on(self, device: torch.device) -> torch.device:
        return device

    def reserve(self, needs: Sequence[Need]) -> None:
        """Checks that there is room for all of these, which `allocate` is about to be asked for."""

    def allocate(self, need: Need) -> dict[str, Any]:
        return {spec.name: self._zeros(spec, need) for spec in need.plan.specs}

    def holds(self, tensor: Tensor, spec: TensorSpec, device: torch.device) -> bool:
        """Whether `tensor` can stay where it is, as state of a parameter on `device`."""
        return tensor.device == self._home(spec, device) and tensor.is_contiguous()

    def update(self, backend: Backend, device: torch.device, batch: Iterable[Work]) -> None:
        """Steps parameters that are all on `device`."""
        update_in_place(backend, batch)

    def prefetch(self, device: torch.device, states: Sequence[Stored]) -> None:
        """A hint that `update` will come with these, in this order."""

    def evict(self) -> None:
        """Frees the device buffers that `update` keeps for its next call."""

    def buffer_bytes(self) -> dict[str, int]:
        """What is kept beside the state, by tier."""
        return {}

    def forecast_buffer_bytes(self, batches: Sequence[Sequence[Need]], moves_gradients: bool) -> dict[str, int]:
        """`buffer_bytes` after `update` has had these batches, which are of one accelerator."""
        return {}

    def _home(self, spec: TensorSpec, device: torch.device) -> torch.device:
        return device if self.tier(spec, device) == "device" else CPU

    def _zeros(self, spec: TensorSpec, need: Need) -> Any:
        return spec.zeros(need.layout, self._home(spec, need.device))


def update_in_place(backend: Backend, batch: Iterable[Work]) -> None:
    """Steps work whose weights and state are on one device. The gradient is there too, or on the host."""
    ready = []
    for work in batch:
        weights, grad = work.weights, work.grad
        if weights.is_contiguous() and grad.is_contiguous() and _is_readable(grad, weights):
            ready.append(work)
        else:
            for tile in work.state.tiles(copy_limit() if grad.device == weights.device else _UPLOAD):
                update_tile(backend, work, tile, work.state.cut(tile))
        if len(ready) == _BATCH:
            backend.update(ready)
            ready = []
    backend.update(ready)


def copy_limit() -> int:
    """The most elements of a strided tensor that are copied at a time."""
    return 4 * TILE


def update_tile(backend: Backend, work: Work, tile: Tile, state: Stored) -> None:
    """Steps one tile, whose state is `state`, through copies of what the backend can't take as it is."""
    part = work.cut(tile, state)
    if not _is_readable(part.grad, part.weights):
        narrows = part.grad.dtype is torch.float64 and part.weights.dtype is not torch.float64
        part = part._replace(grad=(part.grad.float() if narrows else part.grad).to(part.weights.device))
    backend.update([part])
    if not work.weights.is_contiguous():
        copy_to_range(work.weights, tile.start, part.weights)


def _is_readable(grad: Tensor, weights: Tensor) -> bool:
    return grad.is_cpu == weights.is_cpu and (grad.dtype is not torch.float64 or weights.dtype is torch.float64)
