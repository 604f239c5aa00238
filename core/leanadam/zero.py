"""ZeRO wrappers, which build an optimizer on each rank for that rank's share of the parameters.

They tell it nothing of the others, and copy their keywords into every group. So the optimizer looks for one among its
callers, or it would clip by one rank's norm and give several tensors the same random bits.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanadam.callers import frames_of


class ZeroWrapper:
    """torch's ZeroRedundancyOptimizer or fairscale's OSS."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = weakref.proxy(wrapper)
        self._positions: dict[int, int] = {}
        self.process_group: Any = vars(wrapper).get("process_group") or wrapper.group

    @classmethod
    def among_callers(cls) -> ZeroWrapper | None:
        for frame in frames_of("torch.distributed.optim.zero_redundancy_optimizer", "fairscale.optim.oss"):
            if isinstance(wrapper := frame.f_locals.get("self"), torch.optim.Optimizer):
                return cls(wrapper)
        return None

    def without_keywords(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A group without what the wrapper copied in, which the constructor has had too, and has made sense of."""
        copied = self._wrapper.defaults
        return {key: value for key, value in group.items() if key not in copied or copied[key] is not value}

    def whole_group(self, number: int) -> list[Tensor]:
        return list(self._wrapper.param_groups[number]["params"])

    def position(self, param: Tensor) -> int:
        """Among the parameters of all ranks."""
        if id(param) not in self._positions:
            params = (each for group in self._wrapper.param_groups for each in group["params"])
            self._positions = {id(each): position for position, each in enumerate(params)}
        return self._positions[id(param)]
