"""What a state format is: declared tensors, and a way in and out of them for one tile."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from leanadam.formats.buffers import Buffer, Buffers
from leanadam.tensors.noise import Noise
from leanadam.tensors.specs import TensorSpec

if TYPE_CHECKING:
    from leanadam.formats.stored import Stored


@dataclass(frozen=True, eq=False)
class Format(abc.ABC):
    name: str
    ids: Mapping[type[Buffer], int]
    """Its mark in checkpoints, by the kind of a rule's first buffer. It can't hold other kinds. Never reused."""

    is_dense: ClassVar[bool] = False
    """Whether its tensors are the moments themselves."""

    def largest_decay(self, buffer: Buffer) -> float:
        """Past this, rounding feeds the buffer's momentum more noise than its decay removes."""
        return 1.0

    def obstacle(self, moments: Sequence[Tensor], buffer: Buffer) -> str | None:
        """Why it can't hold these values of a buffer's moments, which no step would have given."""
        return None

    def known_gain(self, buffer: Buffer) -> float | None:
        """Its steps' length over that of fp32 state's after 20,000, if keeping this buffer puts that 5% or more off."""
        return None

    def block_size(self, requested: int | None) -> int:
        """The block size to use. 1 means that elements are stored independently."""
        return 1

    @abc.abstractmethod
    def specs(self, buffers: Buffers) -> tuple[TensorSpec, ...]: ...

    @abc.abstractmethod
    def decode(self, tile: Stored, noise: Noise) -> list[Tensor]:
        """The tile's moments, flat, in the order of their names. `noise` is that of the step that encoded them."""

    @abc.abstractmethod
    def encode(self, moments: Sequence[Tensor], tile: Stored, noise: Noise) -> None:
        """Writes the moments into the tile."""

    def limit_outliers(self, moments: Sequence[Tensor], tile: Stored) -> Sequence[Tensor]:
        """What to encode of a step's new moments, given the tile as it was before the step."""
        return moments

    def limit_converted(self, moments: Sequence[Tensor], tile: Stored) -> Sequence[Tensor]:
        """What to encode of moments that come from another format."""
        return moments

    def damage(self, tile: Stored) -> str | None:
        """What is wrong with a tile from a checkpoint, if no encoder can have written it."""
        return None
