"""The contract that every backend keeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from leanadam.layout import Tile
from leanadam.rules import Coefficients
from leanadam.stored import Stored
from leanadam.strided import read_range


class Work(NamedTuple):
    """One step of a parameter, or of a tile of it. `state.step` counts the steps before this one."""

    weights: Tensor
    grad: Tensor
    state: Stored
    coefficients: Coefficients

    def cut(self, tile: Tile, state: Stored | None = None) -> Work:
        """Views of what is contiguous, and copies of what isn't. `state` is the tile's, if that is elsewhere."""
        weights, grad = (read_range(tensor, tile.start, tile.stop) for tensor in (self.weights, self.grad))
        return Work(weights, grad, state or self.state.cut(tile), self.coefficients)


class Backend(Protocol):
    """Takes plain, contiguous tensors of any size, and bounds its own scratch."""

    @property
    def name(self) -> str: ...

    def update(self, batch: Sequence[Work]) -> None:
        """Decodes, applies the rule and stores, in place."""

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        """An fp64 host tensor with a row for each tensor: its sum of squares, and how many elements went into it."""
