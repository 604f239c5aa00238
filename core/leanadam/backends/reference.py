"""The `torch` backend: the specification that the kernels are held to. It runs on any device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from leanadam import rules
from leanadam.backends.base import Work
from leanadam.stored import TILE


class TorchBackend:
    name = "torch"
    reads_rms = False

    def update(self, batch: Sequence[Work]) -> None:
        for work in batch:
            self._update(work)

    def _update(self, work: Work) -> None:
        for tile in work.state.tiles():
            _update_tile(work.cut(tile))

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        return _sum_squares(tensors, finite_only)


def _update_tile(work: Work) -> None:
    before = work.state
    after = before._replace(step=before.step + 1)
    plan, noise = before.plan, after.noise()

    weights = plan.weights.load(work.weights, before.tensors)
    weights, moments = rules.update(weights, work.grad.to(weights.dtype), before.decode(), work.coefficients)
    plan.format.encode(moments, after.as_tile(), noise)
    if work.coefficients.moves_weights:
        plan.weights.store(weights, work.weights, after.tensors, noise)


def _sum_squares(tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
    # Not every accelerator has fp64.
    wide = any(tensor.is_cpu or tensor.dtype == torch.float64 for tensor in tensors)
    totals = torch.zeros(len(tensors), 2, dtype=torch.float64 if wide else torch.float32, device=tensors[0].device)
    # One buffer for all: a temporary for each tile would fragment the host's heap by many times its size.
    scratch = totals.new_empty(4 * TILE)
    for tensor, total in zip(tensors, totals, strict=True):
        for part in tensor.view(-1).split(len(scratch)):
            values = scratch[: len(part)].copy_(part)
            total[1].add_(values.isfinite().sum() if finite_only else len(part))
            total[0].add_((values.nan_to_num_(0, 0, 0) if finite_only else values).square_().sum())
    return totals
