"""The `triton` backend: fused GPU kernels, composed from device functions that mirror the `torch` backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from leanadam.backends.base import Launch, Work
from leanadam.backends.triton import norms, paged_work, work
from leanadam.backends.triton.launch import INTERPRETED
from leanadam.formats.coding import Coding
from leanadam.rules import Rule

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 4):
    raise ImportError(f"it needs Triton 3.4 or later, and this is {triton.__version__}")


class TritonBackend:
    name = "triton (interpreted)" if INTERPRETED else "triton"
    interpreted = INTERPRETED
    takes_batches, takes_device_scalars = True, False

    def rehearse_step(
        self, device: torch.device, rule: Rule, coding: Coding, dtype: torch.dtype, grad_dtype: torch.dtype
    ) -> None:
        """Compiles and launches every kernel that such a parameter can need, so that none fails in mid-step."""
        for aligned in (True, False):
            _once(work.rehearse, work.Family(coding, dtype, grad_dtype, aligned), device)
        if coding.resized:
            _once(paged_work.rehearse, device)

    def rehearse_sums(self, device: torch.device, dtype: torch.dtype) -> None:
        _once(norms.rehearse, dtype, device)

    def most_elements(self, coding: Coding, device: torch.device) -> int | None:
        return paged_work.MOST_ELEMENTS if coding.resized else None

    def prepare(self, rule: Rule, works: Sequence[Work]) -> Launch:
        return paged_work.run if works[0].state.coding.resized else work.run

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        return norms.sum_squares(tensors, finite_only)


@functools.cache
def _once(rehearsal: Callable[..., None], *arguments: object) -> None:
    rehearsal(*arguments)
