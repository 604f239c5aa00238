"""State rests in pinned host memory, and passes through a ring of device buffers in its stored format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.backends import Work
from leanadam.formats.coding import Coding
from leanadam.formats.stored import Stored
from leanadam.options.keywords import Settings
from leanadam.placement.host_memory import Pool, pinned, require_host_memory
from leanadam.placement.resident import Placement
from leanadam.placement.ring import DEFAULT_BUFFER_BYTES, DEPTH, Buffer, Load, Ring, buffer_sizes, plan_loads
from leanadam.placement.updater import Updater
from leanadam.tensors.layout import Tile
from leanadam.tensors.specs import TensorSpec

_SCRATCH_BYTES = 32 * 2**20  # the share of the budget that is left to the backend


class Swap(Placement):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._pool = Pool()
        self._rings: dict[torch.device, Ring] = {}
        self._prefetched: dict[torch.device, list[object]] = {}

    def tier(self, spec: TensorSpec, device: torch.device) -> str:
        keys = self._settings["state_keys"]
        leaves = keys is None or not spec.moments or any(name in keys for name in spec.moments)
        return "host" if leaves else super().tier(spec, device)

    def reserve(self, states: Sequence[Stored]) -> None:
        self.evict()
        tensors = [
            (spec, each) for each in states for spec in each.coding.specs if self.tier(spec, each.device) == "host"
        ]
        require_host_memory(sum(spec.nbytes(state.layout) for spec, state in tensors))
        to_pin = [(spec.nbytes(state.layout), state.device) for spec, state in tensors if self._pins(spec, state)]
        self._pool.fill(pinned([size for size, _ in to_pin], self._ring(to_pin[0][1]).device) if to_pin else [])

    def holds(self, tensor: Tensor, spec: TensorSpec, device: torch.device) -> bool:
        pooled = self._travels(spec, device) and not spec.resizes
        return super().holds(tensor, spec, device) and (not pooled or self._pool.owns(tensor))

    def update(self, updater: Updater, device: torch.device, works: Sequence[Work]) -> None:
        if device.type == "cpu":
            super().update(updater, device, works)
            return
        states, ring = [work.state for work in works], self._ring(device)
        compute = ring.device.compute()
        try:
            loads = self._start(ring, states)
            for number, load in enumerate(loads):
                # Queued ahead of this load's update, which may keep the host busy for as long as the device.
                if DEPTH <= number + 1 < len(loads):
                    self._upload(ring, ring[number + 1], loads[number + 1], states)
                compute.wait_for(ring[number].arrived)
                try:
                    pairs = zip(load.pieces, ring[number].contents, strict=True)
                    updater.update_tiles([(works[index], tile, visitor) for (index, tile), (_, visitor) in pairs])
                finally:
                    ring.device.download.wait_for(compute.mark())
                    self._download(ring, ring[number])
        finally:
            ring.drain()
            self._prefetched.pop(device, None)
            for buffer in ring.buffers:
                buffer.clear()

    def prefetch(self, device: torch.device, states: Sequence[Stored]) -> None:
        if device.type != "cpu":
            self._start(self._ring(device), states)

    def evict(self) -> None:
        self._prefetched.clear()
        for ring in self._rings.values():
            ring.drain()
            ring.buffers = [Buffer() for _ in ring.buffers]

    def buffer_bytes(self) -> dict[str, int]:
        return {"device": sum(ring.size for ring in self._rings.values())}

    def forecast_buffer_bytes(self, batches: Sequence[Sequence[Stored]], moves_gradients: bool) -> dict[str, int]:
        return {
            "device": sum(buffer_sizes([self._loads(each, each[0].device, self._capacity(None)) for each in batches]))
        }

    def _travels(self, spec: TensorSpec, device: torch.device) -> bool:
        return device.type != "cpu" and self.tier(spec, device) == "host"

    def _pins(self, spec: TensorSpec, state: Stored) -> bool:
        """What is replaced at every step is not pinned."""
        return self._travels(spec, state.device) and not spec.resizes and state.layout.size > 0

    def _zeros(self, spec: TensorSpec, state: Stored) -> Any:
        if self._pins(spec, state):
            return self._pool.take(spec, spec.shape(state.layout), spec.nbytes(state.layout))
        return super()._zeros(spec, state)

    def _ring(self, device: torch.device) -> Ring:
        if device not in self._rings:
            self._rings[device] = Ring(device, self.traffic)
        return self._rings[device]

    def _travelling(self, coding: Coding, device: torch.device) -> list[TensorSpec]:
        return [spec for spec in coding.specs if self._travels(spec, device)]

    def _loads(self, states: Sequence[Stored], device: torch.device, capacity: int) -> list[Load]:
        def size_of(index: int, tile: Tile) -> int:
            return sum(spec.tile_bytes(tile) for spec in self._travelling(states[index].coding, device))

        return list(plan_loads([state.layout for state in states], capacity, size_of))

    def _start(self, ring: Ring, states: Sequence[Stored]) -> list[Load]:
        """Plans the loads, and has the first on their way, unless a prefetch has sent just those."""
        if not ring.size:  # settled when the ring is made, so that loads stay the same from step to step
            ring.capacity = self._capacity(ring.device.free_bytes())
        loads = self._loads(states, ring.device.device, ring.capacity)
        # In-place writes, by a checkpoint loader for one, show in a tensor's version.
        identity: list[object] = [
            (tile, states[index].seed, states[index].stream, id(tensor), tensor.is_inference() or tensor._version)
            for load in loads[:DEPTH]
            for index, tile in load.pieces
            for tensor in states[index].all_tensors()
        ]
        shortfall = ring.shortfall(loads)
        if identity == self._prefetched.get(ring.device.device) and not shortfall:
            return loads
        if shortfall:
            ring.drain()
            for number in shortfall:
                ring.buffers[number] = Buffer()
            for number, size in shortfall.items():
                ring[number].memory = torch.empty(size, dtype=torch.uint8, device=ring.device.device)
            # The allocator may have handed out memory that work on the compute stream has yet to finish with.
            ring.device.upload.wait_for(ring.device.compute().mark())
        for number, load in enumerate(loads[:DEPTH]):
            self._upload(ring, ring[number], load, states)
        self._prefetched[ring.device.device] = identity
        return loads

    def _capacity(self, free: int | None) -> int:
        """Of one buffer."""
        budget = self._settings["buffer_bytes"] or DEFAULT_BUFFER_BYTES
        if free is not None:
            budget = min(budget, int(free * self._settings["mem_fraction_static"]))
        return max(budget - _SCRATCH_BYTES, budget // 2) // DEPTH

    def _upload(self, ring: Ring, buffer: Buffer, load: Load, states: Sequence[Stored]) -> None:
        buffer.clear()
        ring.device.upload.wait_for(buffer.left)

        def visiting(tensor: Tensor) -> Tensor:
            self.traffic.to_device_bytes += tensor.nbytes
            return buffer.take(len(tensor), tensor.dtype).copy_(tensor, non_blocking=ring.device.has_streams)

        with ring.device.upload.running():
            for index, tile in load.pieces:
                home = states[index].cut(tile)
                tensors = dict(home.tensors)
                for spec in self._travelling(home.coding, ring.device.device):
                    tensors[spec.name] = spec.map(visiting, tensors[spec.name])
                buffer.contents.append((home, home._replace(tensors=tensors)))
        buffer.arrived = ring.device.upload.mark()

    def _download(self, ring: Ring, buffer: Buffer) -> None:
        with ring.device.download.running():
            for home, visitor in buffer.contents:
                for spec in self._travelling(home.coding, ring.device.device):
                    self.traffic.to_host_bytes += sum(each.nbytes for each in spec.tensors(visitor.tensors[spec.name]))
                    spec.assign(home.tensors[spec.name], visitor.tensors[spec.name], ring.device.has_streams)
        buffer.left = ring.device.download.mark()
