"""State that has been read and checked, from a checkpoint or a live entry, and has not been moved."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from leanadam.formats.stored import Stored
from leanadam.tensors.ranges import read_range
from leanadam.weights import WIDE, WeightMode


class Source(NamedTuple):
    """With its defaults, it is no state at all."""

    step: int = 0
    stream: int | None = None
    """Of its random bits, under its group's seed. `None` if it has none yet."""
    names: tuple[str, ...] = ()
    """Of its moments."""
    moments: Callable[[int, int], list[Tensor]] = lambda start, stop: []
    """Decodes a range of elements."""
    weights: WeightMode = WIDE
    extra_bits: Mapping[str, Any] = {}
    """The weight mode's tensors."""
    stored: Stored | None = None
    """All of the above, if it is in one of our formats and can be taken over bit for bit. Without `names`, zeros."""
    others: Mapping[Any, Any] = {}
    """What users and wrappers keep in the same entry."""
    is_made_up: bool = False
    """Whether its moments were assigned, and so may be such as no step gives."""

    @classmethod
    def of(cls, stored: Stored, step: int, others: Mapping[Any, Any]) -> Source:
        coding, moments = stored.coding, functools.partial(stored.moments, step)
        extra_bits = stored.without_moments().tensors
        return cls(step, stored.stream, coding.names, moments, coding.weights, extra_bits, stored, others)

    def with_moments(self, given: Mapping[str, Tensor]) -> Source:
        """With these in place of its own of the same names."""
        names = tuple(dict.fromkeys((*self.names, *given)))
        own_names, own = (self.names, self.moments) if len(names) > len(given) else ((), Source().moments)

        def moments(start: int, stop: int) -> list[Tensor]:
            decoded = dict(zip(own_names, own(start, stop), strict=True))
            return [read_range(given[name], start, stop) if name in given else decoded[name] for name in names]

        return self._replace(names=names, moments=moments, stored=None) if given else self
