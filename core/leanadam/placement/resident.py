"""State on its parameter's device. The other placements start from this one, and come down to it for CPU parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.backends import Work
from leanadam.formats.coding import Coding
from leanadam.formats.stored import Stored
from leanadam.options.keywords import Settings
from leanadam.placement.device import Traffic
from leanadam.placement.updater import Updater
from leanadam.tensors.specs import TensorSpec
from leanadam.weights import STOCHASTIC, WeightMode

CPU = torch.device("cpu")


class Placement:
    automatic_weights: WeightMode = STOCHASTIC

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.traffic = Traffic()

    def refuse(self, coding: Coding) -> None:
        """Raises if such state can't be placed."""

    def tier(self, spec: TensorSpec, device: torch.device) -> str:
        """Where a tensor of a parameter on `device` rests: "device", "host" or "disk"."""
        return "host" if device.type == "cpu" else "device"

    def updates_on(self, device: torch.device) -> torch.device:
        return device

    def claim(self) -> None:
        """Makes the state this process's own, which after a fork it may not be. It comes before every use."""

    def reserve(self, states: Sequence[Stored]) -> None:
        """Checks that there is room for all of these, which `allocate` is about to be asked for."""

    def allocate(self, state: Stored) -> dict[str, Any]:
        return {spec.name: self._zeros(spec, state) for spec in state.coding.specs}

    def holds(self, tensor: Tensor, spec: TensorSpec, device: torch.device) -> bool:
        """Whether `tensor` can stay where it is, as state of a parameter on `device`."""
        return tensor.device == self._home(spec, device) and tensor.is_contiguous()

    def update(self, updater: Updater, device: torch.device, works: Sequence[Work]) -> None:
        """Steps parameters that are all on `device`. Even if it raises, each tile that has stepped is back home."""
        updater.update(works, repeats=True)

    def prefetch(self, device: torch.device, states: Sequence[Stored]) -> None:
        """A hint that `update` will come with these, in this order."""

    def evict(self) -> None:
        """Frees the device buffers that `update` keeps for its next call."""

    def buffer_bytes(self) -> dict[str, int]:
        """What is kept beside the state, by tier."""
        return {}

    def forecast_buffer_bytes(self, batches: Sequence[Sequence[Stored]], moves_gradients: bool) -> dict[str, int]:
        """`buffer_bytes` after `update` has had these batches, which are of one accelerator."""
        return {}

    def _home(self, spec: TensorSpec, device: torch.device) -> torch.device:
        return device if self.tier(spec, device) == "device" else CPU

    def _zeros(self, spec: TensorSpec, state: Stored) -> Any:
        return spec.zeros(state.layout, self._home(spec, state.device))
