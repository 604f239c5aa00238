"""State rests in a file, and is updated on the host. The file is mapped, so the state is ordinary tensors."""

from __future__ import annotations

import itertools
import mmap
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from leanadam.backends import Work
from leanadam.formats.coding import Coding
from leanadam.formats.stored import Stored
from leanadam.options.checks import readable_size
from leanadam.options.keywords import Settings
from leanadam.placement.host import Host
from leanadam.placement.mapped_file import MappedFile
from leanadam.placement.pools import Pool
from leanadam.placement.resident import lacking
from leanadam.placement.ring import plan_loads
from leanadam.placement.updater import Part, Updater
from leanadam.tensors.layout import Tile
from leanadam.tensors.specs import TensorSpec
from leanadam.weights import STOCHASTIC, WeightMode

_WINDOW = 32 * 2**20  # of state in memory at a time
_READ_AHEAD = 2  # windows


class Disk(Host):
    automatic_weights: WeightMode = STOCHASTIC

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if sys.platform == "win32":
            raise RuntimeError("placement='disk' is not supported on Windows: use placement='cpu'.")
        self._folder = Path(os.path.expandvars(settings["offload_dir"] or "")).expanduser().absolute()
        self._pool = Pool()
        self._file: MappedFile | None = None

    def refuse(self, coding: Coding) -> None:
        if coding.resized:
            raise ValueError("placement='disk' can't hold lossless state, whose size changes: use 'fp32' or 'bf16'")

    def claim(self) -> None:
        super().claim()
        if self._file:
            self._file.claim()

    def reserve(self, states: Sequence[Stored]) -> None:
        sizes = [spec.nbytes(state.layout) for spec, state in lacking(states) if state.layout.size]
        try:
            if sizes:
                self._file = self._file or MappedFile(self._folder)
                self._pool.fill(self._file.take(sizes))
        except OSError as error:
            raise OSError(
                f"Can't put {readable_size(sum(sizes))} of optimizer state in {self._folder}: "
                f"{error.strerror or error}. Give another offload_dir, or use a smaller `state`."
            ) from error
        if self._file:
            self._file.announce_write()  # of state that is about to be loaded or converted

    def update(self, updater: Updater, device: torch.device, works: Sequence[Work]) -> None:
        self.claim()
        super().update(updater, device, works)

    def _usual_tier(self, spec: TensorSpec, state: Stored) -> str:
        return "disk"

    def _pool_for(self, spec: TensorSpec, state: Stored) -> Pool | None:
        return self._pool if state.layout.size else None

    def _update_on_host(self, updater: Updater, works: Sequence[Work], repeats: bool) -> None:
        if self._file is None:  # every tensor is empty
            return
        self._file.announce_write()
        states = [work.state for work in works]

        def size_of(index: int, tile: Tile) -> int:
            return sum(spec.tile_bytes(tile) for spec in states[index].coding.specs)

        layouts = [state.layout for state in states]
        loads = [load.pieces for load in plan_loads(layouts, _WINDOW, size_of, most_elements=2**22)]
        for number, pieces in enumerate(loads):
            for index, tile in itertools.chain(*loads[number + _READ_AHEAD * bool(number) : number + _READ_AHEAD + 1]):
                for tensor in states[index].cut(tile).all_tensors():
                    self._file.advise(tensor, mmap.MADV_WILLNEED)
            parts = [Part(works[index], tile, states[index].cut(tile)) for index, tile in pieces]
            updater.update_tiles(parts)
            for tensor in (tensor for part in parts for tensor in part.state.all_tensors()):
                self._file.advise(tensor, mmap.MADV_DONTNEED)  # the system writes it back in its own time
