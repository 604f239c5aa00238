"""State on its parameter's device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from leanadam.backends import Backend, Work
from leanadam.layout import Layout
from leanadam.plan import Plan
from leanadam.stored import TILE
from leanadam.strided import copy_to_range
from leanadam.weights import STOCHASTIC, WeightMode

_BATCH = 100  # tensors a call: few enough that their descriptions stay in cache, and die before a garbage collection


class Placement:
    automatic_weights: WeightMode = STOCHASTIC

    def allocate(self, plan: Plan, layout: Layout, device: torch.device) -> dict[str, Any]:
        return {spec.name: spec.zeros(layout, device) for spec in plan.specs}

    def holds(self, tensor: Tensor, device: torch.device) -> bool:
        """Whether `tensor` can stay where it is, as state of a parameter on `device`."""
        return tensor.device == device and tensor.is_contiguous()

    def update(self, backend: Backend, batch: Iterable[Work]) -> None:
        ready = []
        for work in batch:
            if work.weights.is_contiguous() and work.grad.is_contiguous() and not _needs_narrowing(work):
                ready.append(work)
            else:
                _update_through_copies(backend, work)
            if len(ready) == _BATCH:
                backend.update(ready)
                ready = []
        backend.update(ready)


def _needs_narrowing(work: Work) -> bool:
    return work.grad.dtype is torch.float64 and work.weights.dtype is not torch.float64


def _update_through_copies(backend: Backend, work: Work) -> None:
    for tile in work.state.tiles(4 * TILE):
        part = work.cut(tile)
        backend.update([part._replace(grad=part.grad.float()) if _needs_narrowing(part) else part])
        if not work.weights.is_contiguous():
            copy_to_range(work.weights, tile.start, part.weights)
