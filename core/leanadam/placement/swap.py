"""State rests in pinned host memory, and passes through a ring of device buffers in its stored format."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.backends import Backend, Work
from leanadam.layout import Per, TensorSpec, Tile
from leanadam.placement.host_memory import Pool, pinned, require_host_memory
from leanadam.placement.resident import Need, Placement, copy_limit, update_in_place, update_tile
from leanadam.placement.ring import DEPTH, Buffer, Load, Ring, buffer_sizes, plan_loads
from leanadam.placement.settings import DEFAULT_BUFFER_BYTES, Settings
from leanadam.plans import Plan
from leanadam.stored import Stored, tensors_in

_SCRATCH_BYTES = 32 * 2**20  # the share of the budget that is left to the backend


class Swap(Placement):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._pool = Pool()
        self._rings: dict[torch.device, Ring] = {}
        self._prefetched: dict[torch.device, list[object]] = {}

    def tier(self, spec: TensorSpec, device: torch.device) -> str:
        leaves = not spec.moments or any(name in (self._settings.state_keys or ()) for name in spec.moments)
        return "host" if leaves else super().tier(spec, device)

    def reserve(self, needs: Sequence[Need]) -> None:
        self.evict()
        tensors = [(spec, need) for need in needs for spec in need.plan.specs if self.tier(spec, need.device) == "host"]
        require_host_memory(sum(spec.nbytes(need.layout) for spec, need in tensors))
        to_pin = [(spec.nbytes(need.layout), need.device) for spec, need in tensors if self._pins(spec, need)]
        self._pool.fill(pinned([size for size, _ in to_pin], self._ring(to_pin[0][1]).device) if to_pin else [])

    def holds(self, tensor: Tensor, spec: TensorSpec, device: torch.device) -> bool:
        pooled = self._travels(spec, device) and spec.per is not Per.PAGE
        return super().holds(tensor, spec, device) and (not pooled or self._pool.owns(tensor))

    def update(self, backend: Backend, device: torch.device, batch: Iterable[Work]) -> None:
        if device.type == "cpu":
            update_in_place(backend, batch)
            return
        works = list(batch)
        states, ring = [work.state for work in works], self._ring(device)
        compute = ring.device.compute()
        try:
            loads = self._start(ring, states)
            for number, load in enumerate(loads):
                # Queued ahead of this load's update, which may keep the host busy for as long as the device.
                if DEPTH <= number + 1 < len(loads):
                    self._upload(ring, ring[number + 1], loads[number + 1], states)
                compute.wait_for(ring[number].arrived)
                _update_load(backend, works, load, ring[number])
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

    def forecast_buffer_bytes(self, batches: Sequence[Sequence[Need]], moves_gradients: bool) -> dict[str, int]:
        return {
            "device": sum(buffer_sizes([self._loads(each, each[0].device, self._capacity(None)) for each in batches]))
        }

    def _travels(self, spec: TensorSpec, device: torch.device) -> bool:
        return device.type != "cpu" and self.tier(spec, device) == "host"

    def _pins(self, spec: TensorSpec, need: Need) -> bool:
        """Pages are not pinned, since they are replaced at every step."""
        return self._travels(spec, need.device) and spec.per is not Per.PAGE and need.layout.size > 0

    def _zeros(self, spec: TensorSpec, need: Need) -> Any:
        if self._pins(spec, need):
            return self._pool.take(spec, spec.shape(need.layout), spec.nbytes(need.layout))
        return super()._zeros(spec, need)

    def _ring(self, device: torch.device) -> Ring:
        if device not in self._rings:
            self._rings[device] = Ring(device, self.traffic)
        return self._rings[device]

    def _travelling(self, plan: Plan, device: torch.device) -> list[TensorSpec]:
        return [spec for spec in plan.specs if self._travels(spec, device)]

    def _loads(self, states: Sequence[Stored | Need], device: torch.device, capacity: int) -> list[Load]:
        def size_of(index: int, tile: Tile) -> int:
            # The new pages exist beside the old ones.
            specs = self._travelling(states[index].plan, device)
            return sum(spec.tile_bytes(tile) * (2 if spec.per is Per.PAGE else 1) for spec in specs)

        return list(plan_loads([state.layout for state in states], capacity, size_of))

    def _start(self, ring: Ring, states: Sequence[Stored]) -> list[Load]:
        """Plans the loads, and has the first on their way, unless a prefetch has sent just those."""
        if not ring.size:  # settled when the ring is made, so that loads stay the same from step to step
            ring.capacity = self._capacity(ring.device.free_bytes())
        loads = self._loads(states, ring.device.device, ring.capacity)
        # In-place writes, by a checkpoint loader for one, show in a tensor's version.
        identity: list[object] = [
            (tile, id(tensor), tensor.is_inference() or tensor._version)
            for load in loads[:DEPTH]
            for index, tile in load.pieces
            for spec in states[index].plan.specs
            for tensor in tensors_in(states[index].tensors[spec.name])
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
        budget = self._settings.buffer_bytes or DEFAULT_BUFFER_BYTES
        if free is not None:
            budget = min(budget, int(free * self._settings.mem_fraction_static))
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
                for spec in self._travelling(home.plan, ring.device.device):
                    value = tensors[spec.name]
                    tensors[spec.name] = [*map(visiting, value)] if spec.per is Per.PAGE else visiting(value)
                buffer.contents.append((home, home._replace(tensors=tensors)))
        buffer.arrived = ring.device.upload.mark()

    def _download(self, ring: Ring, buffer: Buffer) -> None:
        with ring.device.download.running():
            for home, visitor in buffer.contents:
                for spec in self._travelling(home.plan, ring.device.device):
                    resting, updated = home.tensors[spec.name], visitor.tensors[spec.name]
                    self.traffic.to_host_bytes += sum(tensor.nbytes for tensor in tensors_in(updated))
                    if spec.per is Per.PAGE:
                        for number, page in enumerate(updated):
                            resting[number] = page.cpu()  # blocks, so the device's page can be freed at any time
                    else:
                        resting.copy_(updated, non_blocking=ring.device.has_streams)
        buffer.left = ring.device.download.mark()


def _update_load(backend: Backend, works: Sequence[Work], load: Load, buffer: Buffer) -> None:
    contiguous = []
    for (index, tile), (_, visitor) in zip(load.pieces, buffer.contents, strict=True):
        work = works[index]
        visitor = visitor._replace(seed=work.state.seed, step=work.state.step)  # a prefetch may have seen other values
        if work.weights.is_contiguous() and work.grad.is_contiguous():
            contiguous.append(work.cut(tile, visitor))
            continue
        for part in visitor.tiles(copy_limit()):
            in_whole = part._replace(start=tile.start + part.start, stop=tile.start + part.stop)
            update_tile(backend, work, in_whole, visitor.cut(part))
    update_in_place(backend, contiguous)
