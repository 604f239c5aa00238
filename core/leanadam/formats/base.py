"""What a state format is: declared tensors, and a way in and out of them for one tile."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from leanadam.layout import TensorSpec
from leanadam.noise import Noise
from leanadam.rules import Moments


def moment_names(amsgrad: bool) -> tuple[str, ...]:
    return Moments._fields if amsgrad else Moments._fields[:2]


class StateTile(NamedTuple):
    """One tile's part of each stored tensor, flat, with what it takes to find the blocks."""

    tensors: Mapping[str, Any]
    """Tensors, and `Pages` for what is declared by the page."""
    size: int
    columns: int
    block_size: int
    amsgrad: bool


@dataclass(frozen=True, eq=False)
class Format(abc.ABC):
    name: str
    id: int
    """Its mark in checkpoints. Never reused."""

    @property
    def largest_beta1(self) -> float:
        """Past this, rounding feeds `exp_avg` more noise than its decay removes."""
        return 1.0

    def refuse(self, beta1: float) -> None:
        if beta1 > self.largest_beta1:
            raise ValueError(
                f"state='{self.name}' takes a beta1 of at most {self.largest_beta1}, not {beta1}: rounding noise "
                "would build up in the momentum. Use a wider format."
            )

    def block_size(self, requested: int | None) -> int:
        """The block size to use. 1 means that elements are stored independently."""
        return 1

    @abc.abstractmethod
    def specs(self, amsgrad: bool) -> tuple[TensorSpec, ...]: ...

    @abc.abstractmethod
    def decode(self, state: StateTile, noise: Noise) -> Moments:
        """The tile's moments, flat. `noise` is that of the step that encoded them."""

    @abc.abstractmethod
    def encode(self, moments: Moments, state: StateTile, noise: Noise) -> None:
        """Writes the moments into the tile."""

    def damage(self, state: StateTile) -> str | None:
        """What is wrong with a tile from a checkpoint, if no encoder can have written it."""
        return None
