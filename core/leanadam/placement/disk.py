"""State rests in files, and is updated on the host.

The files are mapped, so state is ordinary tensors to checkpoints and backends. They have no names, so no two optimizers
can share one, and the system removes each when its last tensor goes, even if the process is killed.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leanadam.backends import Backend, Work
from leanadam.choices import readable_size
from leanadam.layout import TensorSpec, Tile
from leanadam.placement.host import Host
from leanadam.placement.host_memory import Pool, aligned, carve
from leanadam.placement.resident import Need, update_tile
from leanadam.placement.ring import plan_loads
from leanadam.placement.settings import Settings
from leanadam.plans import Plan
from leanadam.stored import Stored
from leanadam.weights import STOCHASTIC, WeightMode

_WINDOW = 32 * 2**20  # of state in memory at a time
_READ_AHEAD = 2  # windows


class Disk(Host):
    automatic_weights: WeightMode = STOCHASTIC

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if sys.platform == "win32":
            raise RuntimeError("placement='disk' is not supported on Windows: use placement='cpu'.")
        self._folder = Path(os.path.expandvars(settings.offload_dir or "")).expanduser().absolute()
        self._pool = Pool()
        self._addresses: weakref.WeakKeyDictionary[mmap.mmap, range] = weakref.WeakKeyDictionary()

    def refuse(self, plan: Plan) -> None:
        if plan.paged:
            raise ValueError("placement='disk' can't hold lossless state, whose size changes: use 'fp32' or 'bf16'")

    def tier(self, spec: TensorSpec, device: torch.device) -> str:
        return "disk"

    def reserve(self, needs: Sequence[Need]) -> None:
        sizes = [spec.nbytes(need.layout) for need in needs if need.layout.size for spec in need.plan.specs]
        if sizes:
            memory = self._map_new_file(sum(map(aligned, sizes)))
            pieces = carve(memory, sizes)
            self._addresses[memory] = range(pieces[0].data_ptr(), pieces[0].data_ptr() + len(memory))
            self._pool.fill(pieces)

    def holds(self, tensor: Tensor, spec: TensorSpec, device: torch.device) -> bool:
        return super().holds(tensor, spec, device) and self._pool.owns(tensor)

    def _zeros(self, spec: TensorSpec, need: Need) -> Any:
        if not need.layout.size:
            return super()._zeros(spec, need)
        return self._pool.take(spec, spec.shape(need.layout), spec.nbytes(need.layout))

    def _update_on_host(self, backend: Backend, batch: Iterable[Work]) -> None:
        works = list(batch)
        states = [work.state for work in works]

        def size_of(index: int, tile: Tile) -> int:
            return sum(spec.tile_bytes(tile) for spec in states[index].plan.specs)

        loads = [
            load.pieces
            for load in plan_loads([state.layout for state in states], _WINDOW, size_of, most_elements=2**22)
        ]
        for number, pieces in enumerate(loads):
            for index, tile in itertools.chain(*loads[number + _READ_AHEAD * bool(number) : number + _READ_AHEAD + 1]):
                self._advise(states[index].cut(tile), mmap.MADV_WILLNEED)
            for index, tile in pieces:
                part = states[index].cut(tile)
                update_tile(backend, works[index], tile, part)
                self._advise(part, mmap.MADV_DONTNEED)  # the system writes it back in its own time, and nothing is lost

    def _advise(self, part: Stored, advice: int) -> None:
        for tensor in part.tensors.values():
            # Dropping pages of anything but our files would erase them.
            if any(tensor.data_ptr() in addresses for addresses in self._addresses.values()):
                start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
                length = tensor.data_ptr() + tensor.nbytes - start
                # `mmap.madvise` would hold the GIL through the reads that it starts.
                _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)

    def _map_new_file(self, size: int) -> mmap.mmap:
        """Takes all its space now: a mapped page that the disk can't hold later would kill the process mid-step."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if size > (free := shutil.disk_usage(self._folder).free):
                raise OSError(f"only {readable_size(free)} is free")
            with tempfile.TemporaryFile(dir=self._folder, prefix="leanadam-") as file:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
                else:
                    file.writelines(bytes(min(_WINDOW, size - start)) for start in range(0, size, _WINDOW))
                    file.flush()
                return mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise OSError(
                f"Can't put {readable_size(size)} of optimizer state in {self._folder}: {error.strerror or error}. "
                "Give another offload_dir, or use a smaller `state`."
            ) from error


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
