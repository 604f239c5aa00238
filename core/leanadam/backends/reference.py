"""The `torch` backend: the specification that the kernels are held to. It runs on any device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.backends.base import Launch, Scalars, Work
from leanadam.formats.coding import Coding
from leanadam.rules import Rule
from leanadam.tensors.layout import TILE


class TorchBackend:
    name = "torch"
    takes_batches = takes_device_scalars = False

    def most_elements(self, coding: Coding, device: torch.device) -> int | None:
        return TILE

    def prepare(self, rule: Rule, works: Sequence[Work]) -> Launch:
        return functools.partial(self._launch, rule)

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        return _sum_squares(tensors, finite_only)

    def _launch(self, rule: Rule, works: Sequence[Work], scalars: Scalars) -> None:
        """It works into scratch, so that nothing has changed if it runs out of memory."""
        ((weights, grad, state, row),) = works
        values, count = scalars.rows[row]
        c, coding, noise = rule.Scalars(*values), state.coding, state.noise(count + 1)

        wide = coding.weights.load(weights, state.tensors)
        wide, moments = self._update(rule, coding, wide, grad.to(wide.dtype), state.decode(count), c)
        new_weights, scratch = torch.empty_like(weights), state.map(torch.empty_like)
        coding.format.encode(coding.format.limit_outliers(moments, state), scratch, noise)
        if c.moves_weights:
            coding.weights.store(wide, new_weights, scratch.tensors, noise)
            weights.copy_(new_weights)
        for spec in coding.specs if c.moves_weights else coding.moment_specs:
            spec.adopt(state.tensors[spec.name], scratch.tensors[spec.name])

    def _update(
        self, rule: Rule, coding: Coding, weights: Tensor, grad: Tensor, moments: Sequence[Tensor], c: Any
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The new weights and moments. It writes to none of its arguments."""
        direction, moments = rule.update(weights, grad, moments, c)
        return weights * c.decay - direction * c.step_size, moments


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
