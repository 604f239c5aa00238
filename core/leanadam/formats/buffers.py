"""The kinds of buffer. A rule declares what it keeps by kind, and a format has a coding for each kind that it holds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Buffer:
    """One or more moments, each with a value for every element of the parameter."""

    names: tuple[str, ...]
    """As torch calls them."""
    option: str | None = None
    """The group's flag that turns it on, if it is optional."""
    starts_as: str | None = None
    """The moment that it is a copy of when it is turned on in mid-run."""


@dataclass(frozen=True)
class AdamPair(Buffer):
    """A mean of gradients and a mean of their squares. Block formats code the first relative to the second."""

    names: tuple[str, ...] = ("exp_avg", "exp_avg_sq")


class Factored(AdamPair):
    """An `AdamPair` whose second moment is kept as one value for each row of a matrix and one for each column.

    A tensor that is no matrix, or a small one, gets a plain `AdamPair` in its place.
    """


class Positive(Buffer):
    """A moment that is never negative, and is of the size of the `AdamPair`'s second, which it follows."""


class Signed(Buffer):
    """A momentum alone."""


Buffers = tuple[Buffer, ...]


def moment_names(buffers: Iterable[Buffer]) -> tuple[str, ...]:
    return tuple(name for buffer in buffers for name in buffer.names)
