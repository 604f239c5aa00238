"""Sums of gradients on the host. A gradient comes over in tiles, on a side stream, and the host adds each one in."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.placement.device import Lane, Traffic
from leanadam.placement.host_memory import pinned, require_host_memory
from leanadam.placement.ring import DEPTH, Buffer, Ring, host_capacity, power_of_two
from leanadam.tensors.layout import TILE
from leanadam.tensors.ranges import copy_from_range, read_range


class _Leaving(NamedTuple):
    """A gradient that is still being read, with the stream whose memory it is in, and the mark of its last tile."""

    grad: Tensor
    lane: Lane
    copied: Any


class _Link:
    """One device's way to the host."""

    def __init__(self, ring: Ring, most_held: int) -> None:
        self.ring, self.most_held, self.count = ring, most_held, 0
        self.leaving: deque[_Leaving] = deque()

    def let_go(self, down_to: int) -> None:
        while self.leaving and sum(each.grad.nbytes for each in self.leaving) > down_to:
            oldest = self.leaving.popleft()
            oldest.lane.wait_for(oldest.copied)  # before the allocator can hand its memory out again


class HostSums:
    def __init__(self, dtype: torch.dtype, buffer_bytes: int | None, traffic: Traffic) -> None:
        self._dtype, self._capacity, self._traffic = dtype, host_capacity(buffer_bytes), traffic
        self._memory: dict[Tensor, Tensor] = {}
        self._links: dict[torch.device, _Link] = {}
        self.current: dict[Tensor, Tensor] = {}
        """By parameter, for those that have had a gradient. Their values are whole after `finish`."""

    def dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype == torch.float64 else self._dtype

    def ring_bytes(self, sizes: Sequence[int]) -> int:
        """For one device's gradients, of these sizes in bytes."""
        return DEPTH * min(self._capacity, power_of_two(max(8, *sizes)))

    def allocate(self, shards: Mapping[Tensor, Tensor], go_back: bool) -> None:
        """For these parameters and no others. Sums that will `go_back` to the device are pinned."""
        self.finish()
        kept = {param: sums for param, sums in self._memory.items() if param in shards or param in self.current}
        self._memory = {param: sums for param, sums in kept.items() if sums.shape == shards.get(param, sums).shape}
        sizes = {
            p: shard.numel() * self.dtype_for(shard.dtype).itemsize
            for p, shard in shards.items()
            if p not in self._memory
        }
        require_host_memory(sum(sizes.values()))
        for device in {shard.device for shard in shards.values() if shard.device.type != "cpu"}:
            link = self._link(device, [shard.nbytes for shard in shards.values() if shard.device == device])
            to_pin = [param for param, size in sizes.items() if go_back and size and shards[param].device == device]
            for param, memory in zip(to_pin, pinned([sizes[p] for p in to_pin], link.ring.device), strict=True):
                self._memory[param] = memory.view(self.dtype_for(shards[param].dtype)).view(shards[param].shape)
        for param in (param for param in sizes if param not in self._memory):
            self._memory[param] = torch.zeros(
                shards[param].shape, dtype=self.dtype_for(shards[param].dtype), device="cpu"
            )

    def has_room_for(self, param: Tensor, grad: Tensor) -> bool:
        return (
            param in self._memory
            and self._memory[param].shape == grad.shape
            and (grad.is_cpu or grad.device in self._links)
        )

    def add(self, param: Tensor, grad: Tensor) -> None:
        is_first, sums = param not in self.current, self._memory[param].view(-1)
        self.current[param] = self._memory[param]
        if grad.is_cpu:
            _add(sums, grad, is_first)
            return
        link = self._links[grad.device]
        device, length = link.ring.device, link.ring[0].size // grad.itemsize
        compute = device.compute()
        device.download.wait_for(compute.mark())
        try:
            for start in range(0, len(sums), length):
                buffer, target = link.ring[link.count], sums[start : start + length]
                link.count += 1
                _land(link.ring, buffer)
                with device.download.running():
                    staged = buffer.take(len(target), grad.dtype)
                    copy_from_range(staged, grad, start, device.has_streams)
                buffer.contents, buffer.arrived = [(target, staged, is_first)], device.download.mark()
                self._traffic.to_host_bytes += staged.nbytes
        finally:
            link.leaving.append(_Leaving(grad, compute, device.download.mark()))
        link.let_go(down_to=link.most_held)

    def let_go(self) -> None:
        """Has the streams wait for the copies, whose sources may be written again, as by a CUDA graph's replay."""
        for link in self._links.values():
            link.let_go(down_to=-1)

    def finish(self) -> None:
        for link in self._links.values():
            for number in range(link.count, link.count + DEPTH):  # the oldest first
                _land(link.ring, link.ring[number])
            link.let_go(down_to=-1)

    def nbytes(self) -> int:
        return sum(sums.nbytes for sums in self._memory.values()) + sum(link.ring.size for link in self._links.values())

    def _link(self, device: torch.device, sizes: Sequence[int]) -> _Link:
        size = self.ring_bytes(sizes) // DEPTH
        if device not in self._links or self._links[device].ring[0].size < size:
            require_host_memory(DEPTH * size)
            ring = Ring(device, self._traffic)
            for buffer in ring.buffers:
                (buffer.memory,) = pinned([size], ring.device)
            self._links[device] = _Link(ring, most_held=min(DEPTH * self._capacity, max(sizes)))
        return self._links[device]


def _land(ring: Ring, buffer: Buffer) -> None:
    for target, staged, is_first in buffer.contents:
        ring.device.host_wait_for(buffer.arrived)
        _add(target, staged, is_first)
    buffer.clear()


def _add(sums: Tensor, values: Tensor, is_first: bool) -> None:
    """In tiles, since torch makes a copy of what it has to cast."""
    for start in range(0, len(sums), 4 * TILE):
        part = sums[start : start + 4 * TILE]
        (part.copy_ if is_first else part.add_)(read_range(values, start, start + len(part)))
