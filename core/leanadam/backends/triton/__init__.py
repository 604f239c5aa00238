"""The `triton` backend: fused GPU kernels, composed from device functions that mirror the `torch` backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from leanadam.backends.base import Work, in_batches
from leanadam.backends.triton import norms, paged_work, work
from leanadam.backends.triton.launch import INTERPRETED
from leanadam.plans import Plan

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 4):
    raise ImportError(f"it needs Triton 3.4 or later, and this is {triton.__version__}")


class TritonBackend:
    name = "triton (interpreted)" if INTERPRETED else "triton"
    interpreted = INTERPRETED
    reads_rms = True

    def rehearse_step(self, device: torch.device, plan: Plan, dtype: torch.dtype, grad_dtype: torch.dtype) -> None:
        """Compiles and launches every kernel that such a parameter can need, so that none fails in mid-step."""
        for aligned in (True, False):
            _once(work.rehearse, work.Family(plan, dtype, grad_dtype, aligned), device)
        if plan.paged:
            _once(paged_work.rehearse, device)

    def rehearse_sums(self, device: torch.device, dtype: torch.dtype) -> None:
        _once(norms.rehearse, dtype, device)

    def update(self, batch: Sequence[Work]) -> None:
        work.run([each for each in batch if not each.state.plan.paged])
        for part in in_batches([each for each in batch if each.state.plan.paged], paged_work.MOST_ELEMENTS):
            paged_work.run(part)

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        return norms.sum_squares(tensors, finite_only)


@functools.cache
def _once(rehearsal: Callable[..., None], *arguments: object) -> None:
    rehearsal(*arguments)
