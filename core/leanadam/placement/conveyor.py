"""Brings what rests on the host to the device for its update, through a ring of buffers there, and takes it back.

The host only queues the work. The ring keeps turning from one call to the next, and runs ahead into the state that
came next in the last step, so updates that are made during the backward pass find their state waiting.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanadam.backends import Work
from leanadam.formats.stored import Stored
from leanadam.options.keywords import Settings
from leanadam.placement.device import Device
from leanadam.placement.ring import DEPTH, Buffer, Load, device_capacity, plan_loads
from leanadam.placement.updater import Part, Updater
from leanadam.tensors.layout import Tile
from leanadam.tensors.ranges import read_range
from leanadam.tensors.specs import TensorSpec


class Cargo(NamedTuple):
    """What one parameter has on the host."""

    state: Stored
    specs: Sequence[TensorSpec]
    grad: Tensor | None = None
    is_only_read: bool = False
    """Then it need not go back."""

    @property
    def stop(self) -> int:
        """Names the call that it is first in. A step may read a parameter's state in one call, and write in another."""
        return id(self.state.tensors) + self.is_only_read

    def tile_bytes(self, tile: Tile) -> int:
        grad_bytes = 0 if self.grad is None else tile.size * self.grad.itemsize
        return grad_bytes + sum(spec.tile_bytes(tile) for spec in self.specs)


class _Visit(NamedTuple):
    """One tile, while it is in a buffer."""

    specs: Sequence[TensorSpec]
    """Of the tensors that go back."""
    home: Stored
    visitor: Stored
    grad: Tensor | None


_Trip = tuple[Load, Sequence[Cargo]]


def loads_of(cargo: Sequence[Cargo], capacity: int) -> list[Load]:
    layouts = [each.state.layout for each in cargo]
    return list(plan_loads(layouts, capacity, lambda index, tile: cargo[index].tile_bytes(tile)))


class Conveyor:
    def __init__(self, device: Device, settings: Settings) -> None:
        self.device, self._settings = device, settings
        self._buffers: deque[Buffer] = deque()
        """The one that has been idle for longest comes first."""
        self._capacity = 0
        self._ahead: deque[tuple[Buffer, object]] = deque()
        """Those that are loaded and not yet updated, each with what tells whether it is still good."""
        self._leaving: set[int] = set()
        """Keys of the host memory that a download may still be writing."""
        self._is_busy = self._may_be_stale = False
        self._load_count = 0
        self._last_key: int | None = None
        self._followed: dict[int | None, Sequence[Cargo]] = {}
        self._expected: dict[int | None, Sequence[Cargo]] = {}
        """What came after each call: in this step, and in the last."""

    @property
    def size(self) -> int:
        return sum(buffer.size for buffer in self._buffers)

    @property
    def capacity(self) -> int:
        """Of one buffer. It is settled when the ring is made, so that loads stay the same from step to step."""
        self._capacity = self._capacity or device_capacity(self._settings, self.device.free_bytes())
        return self._capacity

    def update(self, updater: Updater, works: Sequence[Work], cargo: Sequence[Cargo]) -> None:
        """If it raises, each tile that has stepped is back home. If not, it may still be on its way there."""
        loads, compute = loads_of(cargo, self.capacity), self.device.compute()
        keys = [id(each.state.tensors) for each in cargo]
        grads = [each.grad.data_ptr() for each in cargo if each.grad is not None]
        if not grads:  # whose values can't be fetched ahead
            self._followed[self._last_key], self._last_key = cargo, cargo[0].stop
        self.make_room([load.size for load in loads])
        self.expect_uploads(keys + grads)
        route = [(load, cargo) for load in loads] + list(itertools.islice(self._trips_after(cargo[0].stop), DEPTH))
        try:
            self._check_ahead(route)
            for number, load in enumerate(loads):
                self._load_ahead(route, number, len(loads))
                buffer, _ = self._ahead.popleft()
                compute.wait_for(buffer.arrived)
                try:
                    pairs = zip(load.pieces, buffer.contents, strict=True)
                    updater.update_tiles([Part(works[i], tile, each.visitor, each.grad) for (i, tile), each in pairs])
                finally:
                    self.device.download.wait_for(compute.mark())
                    self._download(buffer)
            self._load_ahead(route, len(loads), len(loads))
        except BaseException:
            self.device.drain()
            self._ahead.clear()
            raise
        self.expect_downloads([] if cargo[0].is_only_read else keys)

    def prefetch(self) -> None:
        """Expects the next step to be like the last."""
        if self._last_key is None and (first := self._expected.get(None)):
            self.make_room([load.size for load in loads_of(first, self.capacity)], counts=False)
            route = list(itertools.islice(self._trips_after(None), DEPTH))
            self._check_ahead(route)
            self._load_ahead(route, 0, 0)

    def make_room(self, sizes: Sequence[int], counts: bool = True) -> None:
        """For more loads of this step. The buffers are all of one size, and no more than the step has loads."""
        count = max(min(self._load_count + len(sizes), DEPTH), len(self._buffers))
        size = max([0, *sizes, *(buffer.size for buffer in self._buffers)])
        if count * size > self.size:
            self._free_buffers()
            self._buffers.extend(
                [Buffer(torch.empty(size, dtype=torch.uint8, device=self.device.device)) for _ in range(count)]
            )
            # The allocator may have handed out memory that work on the compute stream has yet to finish with.
            self.device.upload.wait_for(self.device.compute().mark())
        self._load_count += len(sizes) * counts

    def borrow(self) -> Buffer:
        """A buffer that the upload stream may fill. Its user sets `left`."""
        self._ahead.clear()
        return self._next_buffer()

    def expect_uploads(self, keys: Sequence[int]) -> None:
        if not self._leaving.isdisjoint(keys):
            self.device.upload.wait_for(self.device.download.mark())
            self._leaving.clear()

    def expect_downloads(self, keys: Sequence[int]) -> None:
        self._leaving.update(keys)
        self._is_busy = True

    def drain(self) -> None:
        """Host memory may then be read and written, so what was fetched ahead no longer counts.

        The garbage collector may call it in the middle of an update, whose own loads it must leave alone.
        """
        self._may_be_stale = True
        if self._is_busy:
            self.device.drain()
            self._leaving.clear()
            self._is_busy = False

    def end_step(self) -> None:
        self.drain()
        self._ahead.clear()
        self._expected, self._followed = self._followed or self._expected, {}
        self._last_key, self._load_count = None, 0

    def evict(self) -> None:
        self._free_buffers()
        self._capacity = 0

    def forget(self) -> None:
        """Lets go of all state, which is about to be replaced."""
        self.evict()
        self._expected, self._followed, self._last_key = {}, {}, None

    def __del__(self) -> None:
        self.drain()

    def _free_buffers(self) -> None:
        self.drain()
        self._ahead.clear()
        self._buffers.clear()

    def _trips_after(self, key: int | None) -> Iterator[_Trip]:
        """As far as they are ready to be fetched, and fit."""
        seen = {key}
        while (cargo := self._expected.get(key)) and (key := cargo[0].stop) not in seen:
            if not self._leaving.isdisjoint(id(each.state.tensors) for each in cargo):
                return
            seen.add(key)
            for load in loads_of(cargo, self.capacity):
                if not self._buffers or load.size > self._buffers[0].size:
                    return
                yield load, cargo

    def _check_ahead(self, route: Sequence[_Trip]) -> None:
        identities = [identity for _, identity in self._ahead]
        if self._may_be_stale or identities != list(map(_identity, route[: len(identities)])):
            self._ahead.clear()
        self._may_be_stale = False

    def _load_ahead(self, route: Sequence[_Trip], done: int, own: int) -> None:
        """Fills every idle buffer. The trips from `own` on are for a later call."""
        for number in range(done + len(self._ahead), min(done + len(self._buffers), len(route))):
            self._ahead.append((self._upload(*route[number]), number >= own and _identity(route[number])))

    def _next_buffer(self) -> Buffer:
        buffer, self._is_busy = self._buffers[0], True
        self._buffers.rotate(-1)
        buffer.clear()
        self.device.upload.wait_for(buffer.left)
        return buffer

    def _upload(self, load: Load, cargo: Sequence[Cargo]) -> Buffer:
        buffer = self._next_buffer()

        def visiting(tensor: Tensor) -> Tensor:
            self.device.traffic.to_device_bytes += tensor.nbytes
            return buffer.take(len(tensor), tensor.dtype).copy_(tensor, non_blocking=self.device.has_streams)

        with self.device.upload.running():
            for index, tile in load.pieces:
                state, specs, grad, is_only_read = cargo[index]
                home = state.cut(tile)
                tensors = {**home.tensors, **{spec.name: spec.map(visiting, home.tensors[spec.name]) for spec in specs}}
                grad = None if grad is None else visiting(read_range(grad, tile.start, tile.stop))
                buffer.contents.append(
                    _Visit(() if is_only_read else specs, home, home._replace(tensors=tensors), grad)
                )
        buffer.arrived = self.device.upload.mark()
        return buffer

    def _download(self, buffer: Buffer) -> None:
        with self.device.download.running():
            for specs, home, visitor, _ in buffer.contents:
                for spec in specs:
                    value = visitor.tensors[spec.name]
                    self.device.traffic.to_host_bytes += sum(each.nbytes for each in spec.tensors(value))
                    spec.assign(home.tensors[spec.name], value, self.device.has_streams)
        buffer.left = self.device.download.mark()
        buffer.clear()


def _identity(trip: _Trip) -> object:
    """In-place writes, by a checkpoint loader for one, show in a tensor's version."""
    load, cargo = trip
    return [
        (tile, each.grad is None, each.is_only_read, each.state.seed, each.state.stream, id(tensor), _version(tensor))
        for each, tile in ((cargo[index], tile) for index, tile in load.pieces)
        for tensor in each.state.all_tensors()
    ]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
