"""The `native` backend: hands tensors to the CPU kernel through DLPack, so that it can check them without torch."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from leanadam.backends.base import Work
from leanadam.choices import one_of

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class NativeBackend:
    """Raises ImportError if the kernel was not built or does not load."""

    def __init__(self) -> None:
        self._kernel: Any = importlib.import_module("leanadam._native")
        self._isa = _choose_isa(self._kernel.instruction_sets())
        self.name = f"native ({self._isa})"

    def update(self, batch: Sequence[Work]) -> None:
        self._kernel.update(self._isa, torch.get_num_threads(), [_job(work) for work in batch])

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        capsules = [to_dlpack(tensor) for tensor in tensors]
        sums = self._kernel.sum_squares(self._isa, torch.get_num_threads(), capsules, finite_only)
        return torch.tensor(sums, dtype=torch.float64, device="cpu").view(-1, 2)


def _job(work: Work) -> tuple[Any, ...]:
    weights, grad, (plan, layout, tensors, seed, stream, step, first), coefficients = work
    return (
        to_dlpack(weights),
        to_dlpack(grad),
        [to_dlpack(tensors[spec.name]) for spec in plan.specs],
        plan.format.id,
        plan.weights.id,
        plan.amsgrad,
        plan.block_size,
        layout.columns,
        seed,
        stream,
        step,
        first,
        coefficients.moves_weights,
        coefficients,
    )


def _choose_isa(runnable: Sequence[str]) -> str:
    """`runnable` is what this build holds and this processor can run, best first."""
    forced = os.environ.get("LEANADAM_ISA", "").strip()
    if not forced:
        return runnable[0]
    return one_of("LEANADAM_ISA for this processor", forced.lower().replace("-", ""), runnable)
