"""All that the library knows of DeepSpeed's ZeRO, which swaps an optimizer's parameters for flat partitions.

A partition looks like any vector, but DeepSpeed leaves attributes on the parameters that it has swapped out.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from leanadam.tensors.subclasses import is_subclass

Attributes = Mapping[str, Any]
"""A parameter's `__dict__`."""


class Partitions:
    """Those of one optimizer."""

    def __init__(self) -> None:
        self._groups: list[list[Callable[[], Attributes | None]]] = []
        """The attributes of the parameters that it was given. Holding the parameters would keep alive any that a
        wrapper replaces, and `torch.utils.swap_tensors` refuses a tensor that has a weak reference."""
        self._numbers: dict[int, int] = {}

    def watch(self, group: Iterable[Tensor]) -> None:
        """A subclass's attributes are its data, so it is left out."""
        self._groups.append([_reference(vars(param)) for param in group if not is_subclass(param)])

    def are_among(self, tensors: Iterable[Tensor]) -> bool:
        """Of tensors from the groups. ZeRO swaps all or none, so the first tells."""
        first = next(iter(tensors), None)
        return first is not None and not isinstance(first, Parameter) and first.ndim == 1 and self.count() > 0

    def wrapper(self) -> Any:
        """DeepSpeed's optimizer around this one, or `None`. It shows only under stage 3 or `offload_optimizer`."""
        marks = (each for group in self._groups for each in _attributes(group))
        return next(filter(None, (each.get("_z3_optimizer") or each.get("_zero_optimizer") for each in marks)), None)

    def count(self) -> int:
        """This rank's. Stages 1 and 2 make one for each group."""
        if of_stage_3 := getattr(self.wrapper(), "fp32_partitioned_groups_flat", None):
            return len(of_stage_3)
        return sum(any("_hp_mapping" in each for each in _attributes(group)) for group in self._groups)

    def number(self, partition: Tensor) -> int:
        """Among those of all ranks. Each is stepped at position 0, and two may well hold equal weights."""
        return (torch.distributed.get_rank() << 16) + self._numbers.setdefault(id(partition), len(self._numbers))


def _reference(attributes: Attributes) -> Callable[[], Attributes | None]:
    """Gradient hooks give a parameter a subclass of dict, and must see when that is freed."""
    return (lambda: attributes) if type(attributes) is dict else weakref.ref(attributes)


def _attributes(group: Iterable[Callable[[], Attributes | None]]) -> Iterator[Attributes]:
    return filter(None, (reference() for reference in group))
