"""What the streaming placements share: cutting tensors into loads, and the buffers that loads pass through."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.backends.scratch import MOST_SCRATCH
from leanadam.options.keywords import Settings
from leanadam.placement.host_memory import ALIGNMENT, aligned
from leanadam.tensors.layout import Layout, Tile

DEFAULT_BUFFER_BYTES = 256 * 2**20

DEPTH = 3
"""One buffer arriving, one being updated and one leaving."""

_LEAST_SCRATCH = 32 * 2**20

_WHOLE_VECTORS = 256  # a tile that starts on a multiple of this can be read in wide vectors
_MOST_PADDING = 12 * ALIGNMENT  # of a piece, which has at most that many tensors


class Piece(NamedTuple):
    owner: int
    """The index of its tensor in the batch."""
    tile: Tile


class Load(NamedTuple):
    pieces: list[Piece]
    size: int


def plan_loads(
    layouts: Sequence[Layout], capacity: int, size_of: Callable[[int, Tile], int], most_elements: int | None = None
) -> Iterator[Load]:
    """Packs tiles into loads of at most `capacity` bytes, or of one block. `size_of(index, tile)` is a tile's bytes."""
    pieces: list[Piece] = []
    used = 0
    for index, layout in enumerate(layouts):
        limit = min(most_elements or capacity, layout.size)
        # Tiles shrink until the first, which is as large as any, fits.
        while (
            limit > layout.block_size and (size := size_of(index, next(layout.tiles(limit)))) > capacity - _MOST_PADDING
        ):
            limit = min(limit * (capacity - _MOST_PADDING) // size, limit - 1 - limit // 64)
        if _WHOLE_VECTORS < limit < layout.size:
            limit -= limit % _WHOLE_VECTORS
        for tile in layout.tiles(max(limit, 1)):
            size = size_of(index, tile) + _MOST_PADDING
            if pieces and used + size > capacity:
                yield Load(pieces, used)
                pieces, used = [], 0
            pieces.append(Piece(index, tile))
            used += size
    if pieces:
        yield Load(pieces, used)


def buffer_sizes(batches: Sequence[Sequence[Load]]) -> list[int]:
    """What each buffer must hold, for every batch to go round from the first."""
    return [
        max((load.size for loads in batches for load in loads[number::DEPTH]), default=0) for number in range(DEPTH)
    ]


def scratch_share(settings: Settings) -> int:
    """The part of the budget that is left to the backend."""
    return min(max((settings["buffer_bytes"] or 0) // 8, _LEAST_SCRATCH), MOST_SCRATCH)


def device_capacity(settings: Settings, free: int | None) -> int:
    """Of one buffer on a device that has `free` bytes."""
    budget = settings["buffer_bytes"] or DEFAULT_BUFFER_BYTES
    if free is not None:
        budget = min(budget, int(free * settings["mem_fraction_static"]))
    return max(max(budget - scratch_share(settings), budget // 2) // DEPTH, 2 * _MOST_PADDING)


def host_capacity(budget: int | None) -> int:
    """Of one pinned buffer: a power of two, which any pinned allocator gives without waste."""
    return 1 << (((budget or DEFAULT_BUFFER_BYTES) // DEPTH).bit_length() - 1)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length() if size else 0


@dataclass
class Buffer:
    memory: Tensor | None = None
    arrived: Any = None
    left: Any = None
    """The marks of its load's arrival, and of the previous load's departure."""
    contents: list[Any] = field(default_factory=list)
    used: int = 0

    @property
    def size(self) -> int:
        return 0 if self.memory is None else len(self.memory)

    def clear(self) -> None:
        self.contents, self.used = [], 0

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        assert self.memory is not None
        start, size = self.used, count * dtype.itemsize
        self.used += aligned(size)
        return self.memory[start : start + size].view(dtype)
