"""State rests on the host and is updated there. Gradients and weights come over in tiles, and weights go back.

The weights come at every step, since a copy kept on the host would revert changes made from outside.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from leanadam.backends import Work
from leanadam.formats.stored import Stored
from leanadam.options.keywords import Settings
from leanadam.placement.device import Device
from leanadam.placement.host_memory import pinned, require_host_memory
from leanadam.placement.resident import CPU, Placement, lacking
from leanadam.placement.ring import DEPTH, Buffer, Load, buffer_sizes, host_capacity, plan_loads, power_of_two
from leanadam.placement.updater import Updater
from leanadam.tensors.layout import Layout, Tile
from leanadam.tensors.ranges import copy_from_range, copy_to_range, read_range
from leanadam.tensors.specs import TensorSpec
from leanadam.weights import EXACT, WeightMode


class _Ring:
    """Pinned buffers, which one device's loads go round."""

    def __init__(self, device: Device) -> None:
        self.device, self.buffers = device, [Buffer() for _ in range(DEPTH)]

    def __getitem__(self, load_number: int) -> Buffer:
        return self.buffers[load_number % DEPTH]


class Host(Placement):
    automatic_weights: WeightMode = EXACT

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._rings: dict[torch.device, _Ring] = {}

    def updates_on(self, device: torch.device) -> torch.device:
        return CPU

    def reserve(self, states: Sequence[Stored]) -> None:
        require_host_memory(sum(spec.nbytes(state.layout) for spec, state in lacking(states)))

    def update(self, updater: Updater, device: torch.device, works: Sequence[Work]) -> None:
        if device.type == "cpu":
            self._update_on_host(updater, works, repeats=True)
            return
        coming = [(work.weights, work.grad, work.direction) for work in works]
        widths = [sum(each.itemsize for each in own if each is not None and not each.is_cpu) for own in coming]
        loads = self._loads([work.state.layout for work in works], widths)
        ring = self._ring(device, loads)
        try:
            ring.device.download.wait_for(ring.device.compute().mark())
            for number in range(-1, len(loads)):
                if number + 1 < len(loads):
                    _fetch(ring, ring[number + 1], loads[number + 1], works)
                if number >= 0:
                    ring.device.host_wait_for(ring[number].arrived)
                    try:
                        self._update_on_host(updater, ring[number].contents, repeats=False)
                    finally:
                        _send_back(ring, ring[number], loads[number], works)
        finally:
            ring.device.drain()
            for buffer in ring.buffers:
                buffer.clear()

    def end_step(self) -> None:
        super().end_step()
        self.evict()  # only sums of gradients use buffers on the device, and only before a step

    def buffer_bytes(self) -> dict[str, int]:
        return super().buffer_bytes() | {
            "host": sum(each.size for ring in self._rings.values() for each in ring.buffers)
        }

    def forecast_buffer_bytes(self, batches: Sequence[Sequence[Stored]], moves_gradients: bool) -> dict[str, int]:
        loads = [
            self._loads(
                [each.layout for each in states], [each.dtype.itemsize * (1 + moves_gradients) for each in states]
            )
            for states in batches
        ]
        return {"host": sum(map(power_of_two, buffer_sizes(loads)))}

    def _usual_tier(self, spec: TensorSpec, state: Stored) -> str:
        return "host"

    def _loads(self, layouts: Sequence[Layout], widths: Sequence[int]) -> list[Load]:
        """`widths` are the bytes that come over for each element."""
        capacity = host_capacity(self._settings["buffer_bytes"])
        return list(plan_loads(layouts, capacity, lambda index, tile: tile.size * widths[index]))

    def _update_on_host(self, updater: Updater, works: Sequence[Work], repeats: bool) -> None:
        updater.update(works, repeats)

    def _ring(self, device: torch.device, loads: Sequence[Load]) -> _Ring:
        if device not in self._rings:
            self._rings[device] = _Ring(self.conveyor(device).device)
        ring = self._rings[device]
        for buffer, size in zip(ring.buffers, map(power_of_two, buffer_sizes([loads])), strict=True):
            if size > buffer.size:
                require_host_memory(size)
                (buffer.memory,) = pinned([size], ring.device)
        return ring


def _fetch(ring: _Ring, buffer: Buffer, load: Load, works: Sequence[Work]) -> None:
    buffer.clear()
    ring.device.download.wait_for(buffer.left)

    def fetched(tensor: Tensor, tile: Tile) -> Tensor:
        if tensor.is_cpu:  # a sum of gradients
            return read_range(tensor, tile.start, tile.stop)
        part = buffer.take(tile.size, tensor.dtype)
        copy_from_range(part, tensor, tile.start, ring.device.has_streams)
        ring.device.traffic.to_host_bytes += part.nbytes
        return part

    with ring.device.download.running():
        for index, tile in load.pieces:
            work = works[index]
            weights, grad = fetched(work.weights, tile), fetched(work.grad, tile)
            direction = None if work.direction is None else fetched(work.direction, tile)
            buffer.contents.append(Work(weights, grad, work.state.cut(tile), work.row, direction))
    buffer.arrived = ring.device.download.mark()


def _send_back(ring: _Ring, buffer: Buffer, load: Load, works: Sequence[Work]) -> None:
    with ring.device.upload.running():
        for (index, tile), part in zip(load.pieces, buffer.contents, strict=True):
            copy_to_range(works[index].weights, tile.start, part.weights, ring.device.has_streams)
            ring.device.traffic.to_device_bytes += part.weights.nbytes
    buffer.left = ring.device.upload.mark()
