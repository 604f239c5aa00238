"""All that the library knows of DeepSpeed's ZeRO, which swaps an optimizer's parameters for flat partitions.

A partition looks like any vector, but DeepSpeed leaves attributes on the parameters that it has swapped out.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from leanadam.tensors.subclasses import is_subclass


class Partitions:
    """Those of one optimizer."""

    def __init__(self) -> None:
        self._attributes: list[Mapping[str, Any]] = []
        """Of the parameters that it was given. Holding those would keep alive any that a wrapper replaces, and
        `torch.utils.swap_tensors` refuses a tensor that has a weak reference."""
        self._numbers: dict[int, int] = {}

    def watch(self, params: Iterable[Tensor]) -> None:
        self._attributes += [vars(param) for param in params if not is_subclass(param)]  # whose attributes are data

    def are_among(self, tensors: Iterable[Tensor]) -> bool:
        """Of tensors from the groups. ZeRO swaps all or none, so the first tells."""
        first = next(iter(tensors), None)
        if first is None or isinstance(first, Parameter) or first.ndim != 1:
            return False
        return any("_hp_mapping" in each or "_z3_optimizer" in each for each in self._attributes)

    def wrapper(self) -> Any:
        """DeepSpeed's optimizer around this one, under stage 1, 2 or 3. Otherwise `None`."""
        named = (each.get("_z3_optimizer") or each.get("_zero_optimizer") for each in self._attributes)
        return next(filter(None, named), None)

    def count(self) -> int:
        """This rank's, each of which takes a call of `step()`. It is 0 without ZeRO."""
        zero = self.wrapper()
        return len(getattr(zero, "fp32_partitioned_groups_flat", getattr(zero, "single_partition_of_fp32_groups", ())))

    def number(self, partition: Tensor) -> int:
        """Among those of all ranks. Each is stepped at position 0, and two may well hold equal weights."""
        return (torch.distributed.get_rank() << 16) + self._numbers.setdefault(id(partition), len(self._numbers))
