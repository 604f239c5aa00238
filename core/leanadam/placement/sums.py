"""Sums of gradients that rest in pinned host memory. The host neither waits for them nor adds to them.

A parameter's first gradient is copied down as it is. For each later one, the sum comes up a tile at a time, takes the
gradient on a stream of its own, and goes back. Its squares are summed on the way, for the norm.
"""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.backends import Backends
from leanadam.backends.norms import local_sums
from leanadam.formats.stored import Stored
from leanadam.placement.conveyor import Conveyor
from leanadam.placement.device import Lane
from leanadam.placement.host_memory import ALIGNMENT, pinned, require_host_memory
from leanadam.placement.resident import Placement
from leanadam.placement.ring import DEPTH
from leanadam.tensors.layout import TILE
from leanadam.tensors.ranges import copy_from_range, read_range

_CHUNK = 2**20  # elements whose squares are summed together, whatever the tile, so that the budget changes no bit


class _Leaving(NamedTuple):
    """A gradient that is still being read, with the stream whose memory it is in, and the mark of its last tile."""

    grad: Tensor
    lane: Lane
    copied: Any
    factor: object
    """If it is a tensor, it is being read too."""


class _Link:
    """One device's way to the host."""

    def __init__(self, conveyor: Conveyor) -> None:
        self.conveyor, self.largest = conveyor, 0
        self._leaving: deque[_Leaving] = deque()
        self._held = 0

    def hold(self, grad: Tensor, factor: object, compute: Lane) -> None:
        """The backward pass goes on meanwhile, until it has made nearly as many bytes of gradients again.

        Then the copy has usually ended, and little more than one large gradient has been kept alive.
        """
        self._leaving.append(_Leaving(grad, compute, self.conveyor.device.download.mark(), factor))
        self._held += grad.nbytes
        least = min(self.largest // 2, DEPTH * self.conveyor.capacity)
        while self._held - (size := self._leaving[0].grad.nbytes) > max(3 * size // 4, least):
            self._let_go_of_oldest()

    def let_go(self) -> None:
        while self._leaving:
            self._let_go_of_oldest()

    def _let_go_of_oldest(self) -> None:
        oldest = self._leaving.popleft()
        for lane in (oldest.lane, self.conveyor.device.compute()):  # before its memory can be used again
            lane.wait_for(oldest.copied)
        self._held -= oldest.grad.nbytes


class Sum:
    """One parameter's. Its memory lasts from step to step."""

    def __init__(self, memory: Tensor, link: _Link | None, backends: Backends) -> None:
        self._memory, self._link, self._backends = memory, link, backends
        self.values = memory
        """A single gradient keeps its narrower dtype. A step may be given them at any time: it does the waiting."""
        self.is_empty = True
        self.squares: Tensor | None = None
        """As `local_sums` gives them, if they are known. They may be read after `Sums.finish`."""

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    def fits(self, grad: Tensor) -> bool:
        device = self._link.conveyor.device.device if self._link else self._memory.device
        return (grad.shape, grad.device) == (self._memory.shape, device)

    def clear(self) -> None:
        self.is_empty, self.squares = True, None

    def read(self) -> Tensor:
        """The values, for the host to read."""
        if self._link:
            self._link.conveyor.drain()
        return self.values

    def edit(self) -> Tensor:
        """The values in the dtype of sums, for the host to write. They are zeros if it was empty."""
        old = self.read().view(-1)
        if self.is_empty:
            self._memory.zero_()
        elif self.values is not self._memory:
            for start in range(0, len(old), 4 * TILE):
                self._memory.view(-1)[start : start + 4 * TILE] = old[start : start + 4 * TILE].clone()
        self.values, self.is_empty, self.squares = self._memory, False, None
        return self.values

    def add(self, grad: Tensor, factor: float | Tensor = 1.0) -> None:
        """Becomes `factor` times itself, plus `grad`."""
        if self._link is None or not grad.numel():
            self._add_on_host(grad, factor)
            return
        conveyor = self._link.conveyor
        compute = conveyor.device.compute()
        try:
            if self.is_empty and (grad.dtype == self._memory.dtype or grad.itemsize < self._memory.itemsize):
                self._copy_down(grad, conveyor, compute)
            else:
                self._add_on_device(grad, factor, conveyor, compute)
        finally:
            conveyor.expect_downloads([self.values.data_ptr()])
            self._link.hold(grad, factor, compute)
        self.is_empty = False

    def __del__(self) -> None:
        self.read()  # no copy may outlast the memory

    def _add_on_host(self, grad: Tensor, factor: float | Tensor) -> None:
        """In tiles, since torch makes a copy of what it has to cast."""
        sums = self._memory.view(-1)
        for start in range(0, len(sums), 4 * TILE):
            part = sums[start : start + 4 * TILE]
            _add(part, read_range(grad, start, start + len(part)), None if self.is_empty else factor)
        self.values, self.is_empty, self.squares = self._memory, False, None

    def _copy_down(self, grad: Tensor, conveyor: Conveyor, compute: Lane) -> None:
        device, length = conveyor.device, conveyor.capacity // grad.itemsize
        self.squares = local_sums([grad], [grad], self._backends, finite_only=False)
        # At the end of the memory, where widening it from the start overwrites only what has been read.
        flat = self._memory.view(-1).view(grad.dtype)[-grad.numel() :]
        self.values = self._memory if grad.dtype == self._memory.dtype else flat.view(grad.shape)
        device.download.wait_for(compute.mark())
        with device.download.running():
            for start in range(0, len(flat), length):  # torch makes a contiguous copy of what is strided
                copy_from_range(flat[start : start + length], grad, start, device.has_streams)
        device.traffic.to_host_bytes += flat.nbytes

    def _add_on_device(self, grad: Tensor, factor: float | Tensor, conveyor: Conveyor, compute: Lane) -> None:
        device, old, new = conveyor.device, self.values.view(-1), self._memory.view(-1)
        widens = not self.is_empty and old.dtype != new.dtype
        width = new.itemsize + old.itemsize * widens
        length = min(max((conveyor.capacity - ALIGNMENT) // width // _CHUNK, 1) * _CHUNK, len(new))
        starts, squares = range(0, len(new), length), []
        backend = self._backends.for_sums(grad.device, new.dtype)
        conveyor.make_room([length * width + ALIGNMENT] * DEPTH)
        conveyor.expect_uploads([old.data_ptr()])
        device.adding.wait_for(compute.mark())
        for start in starts:
            buffer, home = conveyor.borrow(), new[start : start + length]
            part = buffer.take(len(home), new.dtype)
            arriving = buffer.take(len(home), old.dtype) if widens else part
            if not self.is_empty:
                with device.upload.running():
                    arriving.copy_(old[start : start + length], non_blocking=device.has_streams)
                device.traffic.to_device_bytes += arriving.nbytes
            device.adding.wait_for(device.upload.mark())
            with device.adding.running():
                if widens:
                    part.copy_(arriving)
                _add(part, read_range(grad, start, start + len(home)), None if self.is_empty else factor)
                squares.append(backend.sum_squares(part.split(_CHUNK), False))
                if start == starts[-1]:
                    self.squares = torch.cat(squares).sum(0, keepdim=True)
            device.download.wait_for(device.adding.mark())
            with device.download.running():
                home.copy_(part, non_blocking=device.has_streams)
            buffer.left = device.download.mark()
            device.traffic.to_host_bytes += part.nbytes
        self.values = self._memory


class Sums:
    """Makes one optimizer's sums, and keeps none of them alive."""

    def __init__(self, placement: Placement, dtype: torch.dtype, backends: Backends) -> None:
        self._placement, self._dtype, self._backends = placement, dtype, backends
        self._sums: weakref.WeakSet[Sum] = weakref.WeakSet()
        self._links: dict[torch.device, _Link] = {}

    def dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype == torch.float64 else self._dtype

    def allocate(self, shards: Sequence[Tensor]) -> list[Sum]:
        """An empty sum for the gradients of each."""
        dtypes = [self.dtype_for(shard.dtype) for shard in shards]
        sizes = [shard.numel() * dtype.itemsize for shard, dtype in zip(shards, dtypes, strict=True)]
        require_host_memory(sum(sizes))
        memory: dict[int, Tensor] = {}
        for device in {shard.device for shard in shards if not shard.is_cpu}:
            link = self._links.setdefault(device, _Link(self._placement.conveyor(device)))
            own = [index for index, shard in enumerate(shards) if shard.device == device and sizes[index]]
            link.largest = max([link.largest, *(shards[index].nbytes for index in own)])
            memory.update(zip(own, pinned([sizes[index] for index in own], link.conveyor.device), strict=True))
        sums = []
        for index, (shard, dtype) in enumerate(zip(shards, dtypes, strict=True)):
            flat = (
                memory[index].view(dtype) if index in memory else torch.zeros(shard.numel(), dtype=dtype, device="cpu")
            )
            sums.append(Sum(flat.view(shard.shape), self._links.get(shard.device), self._backends))
        self._sums.update(sums)
        return sums

    def finish(self) -> None:
        """Has the gradients' streams wait until they have been read, and lets go of them. The host doesn't wait."""
        for link in self._links.values():
            link.let_go()

    def squares(self, sums: Sequence[Sum]) -> Tensor:
        """As `local_sums` gives them. If all are known and on one device, they stay there, with no wait."""
        self.finish()
        if unknown := [each for each in sums if each.squares is None]:
            values = [each.read() for each in unknown]
            for each, row in zip(unknown, local_sums(values, values, self._backends, False).split(1), strict=True):
                each.squares = row
        by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for place, squares in enumerate(each.squares for each in sums):
            assert squares is not None
            by_device[squares.device][place] = squares
        if len(by_device) == 1:
            return torch.cat(list(by_device.popitem()[1].values()))
        gathered = torch.zeros(len(sums), 2, dtype=torch.float64, device="cpu")
        for rows in by_device.values():
            gathered[list(rows)] = torch.cat(list(rows.values())).cpu().double()
        return gathered

    def evict(self) -> None:
        """Leaves nothing on the device."""
        self.finish()
        for each in self._sums:
            each.squares = None if each.squares is None else each.squares.cpu()

    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._sums)

    def forecast_bytes(self, states: Sequence[Stored]) -> int:
        return sum(state.layout.size * self.dtype_for(state.dtype).itemsize for state in states)


def _add(sums: Tensor, values: Tensor, factor: float | Tensor | None) -> None:
    """With no `factor`, what is in `sums` is ignored."""
    if factor is None:
        sums.copy_(values)
    else:
        (sums if isinstance(factor, float) and factor == 1 else sums.mul_(factor)).add_(values)
