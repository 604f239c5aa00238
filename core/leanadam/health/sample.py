"""Which elements the monitor follows: a fixed number of tiles, for which every element has the same chance.

Each tensor offers tiles at even intervals of a clock, the more often the larger it is, and the earliest offers make
the sample. So tensors that join later only displace some tiles, and the rest are followed without a break.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from leanadam.formats.coding import SMALLEST_BLOCK
from leanadam.tensors.layout import Layout, Tile

PICKS, PICK_SIZE = 32, 2048
"""No block is longer than a pick."""
_MOST_ROWS = 64
MOST_BLOCKS = _MOST_ROWS + PICK_SIZE // SMALLEST_BLOCK
"""In a pick: the whole ones, and a short one for each row."""
SMALLEST_TENSOR = 4096
"""Smaller ones keep fp32 state, and the shadow test leaves them out too."""

# The multiples of an irrational number spread evenly over the unit interval, however many are taken.
_FOR_TIMES, _FOR_PLACES = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1


@dataclass(eq=False)
class Pick:
    time: float
    place: float
    """From 0 to 1, along its tensor."""

    def tile(self, layout: Layout) -> Tile:
        start = int(self.place * max(layout.size - PICK_SIZE, 0))
        start -= start % layout.columns if layout.columns <= PICK_SIZE else 0
        return next(layout.tiles(min(PICK_SIZE, _MOST_ROWS * layout.columns), start))


class Sample:
    def __init__(self) -> None:
        self._picks: dict[Tensor, list[Pick]] = {}
        """A weak reference to a parameter would make `torch.utils.swap_tensors` refuse it."""
        self._joined = 0

    def of(self, param: Tensor) -> Sequence[Pick]:
        return self._picks.get(param, ())

    def update(self, sizes: Iterable[tuple[Tensor, int]], trained: Container[Tensor]) -> set[Pick]:
        """Takes in parameters, each with its elements on this rank, and keeps only the `trained`. Returns all picks."""
        offers = {param: iter(picks) for param, picks in self._picks.items() if param in trained}
        for param, size in sizes:
            if size and param not in offers:
                self._joined += 1
                offers[param] = _offers(self._joined, size)
        streams = (zip(picks, itertools.repeat(param)) for param, picks in offers.items())
        chosen = list(itertools.islice(heapq.merge(*streams, key=lambda offer: offer[0].time), PICKS))
        self._picks = {param: [] for param in offers}
        for pick, param in chosen:
            self._picks[param].append(pick)
        return {pick for pick, _ in chosen}


def _offers(number: int, size: int) -> Iterator[Pick]:
    for turn in range(max(size // PICK_SIZE, 1)):
        yield Pick((turn + number * _FOR_TIMES % 1) / size, (number * _FOR_PLACES + turn * _FOR_TIMES) % 1)
