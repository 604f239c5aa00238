"""The `native` backend: hands tensors to the CPU kernel through DLPack, so that it can check them without torch."""

from __future__ import annotations

import importlib
import os
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from leanadam.backends.base import Factors, FactorSums, Launch, Scalars, Work
from leanadam.formats.coding import Coding
from leanadam.options.checks import one_of
from leanadam.rules import Rule
from leanadam.rules.base import SQUARE_GAIN

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_RESIZED_ELEMENTS = 2**24  # in one launch, since old and new values that resize exist together until it returns

# Without this interface each tensor costs a capsule, which only many small tensors will notice.
_TENSOR_CLASS = Tensor if "dlpack_exchange_api" in repr(getattr(Tensor, "__dlpack_c_exchange_api__", "")) else None

_DESCRIPTION = struct.Struct("16q")  # `Description`, in csrc/binding/jobs.h
_SUMS_DESCRIPTION = struct.Struct("3q")  # in csrc/binding/factors.h
_FIRST_PROCESS = os.getpid()


class NativeBackend:
    """Raises ImportError if the kernel was not built or does not load."""

    takes_batches, takes_device_scalars = True, False

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._kernel: Any = importlib.import_module("leanadam._native")
        self._isa = _choose_isa(self._kernel.instruction_sets())
        self.name = f"native ({self._isa})"

    def most_elements(self, coding: Coding, device: torch.device) -> int | None:
        return _RESIZED_ELEMENTS if coding.resized else None

    def prepare(self, rule: Rule, works: Sequence[Work]) -> Launch:
        descriptions = b"".join(map(_describe, works))
        pickers = [work.state.coding.tensors_of for work in works]
        resized = [
            (index, spec) for index, work in enumerate(works) for spec in work.state.coding.specs if spec.resizes
        ]

        def launch(works: Sequence[Work], scalars: Scalars) -> None:
            tensors = [
                (weights, grad) + pick(state.tensors)  # noqa: RUF005 (faster than unpacking)
                for (weights, grad, state, _, _), pick in zip(works, pickers, strict=True)
            ]
            if rule.stage == "commit":
                tensors = [(*own, work.direction) for own, work in zip(tensors, works, strict=True)]
            arguments = _readable((tensors, scalars.values.contiguous(), scalars.counts.contiguous(), scalars.roots))
            capsules = self._kernel.step(self._context(), rule.kernel, descriptions, *arguments)
            for (index, spec), own in zip(resized, capsules, strict=True):
                spec.adopt(works[index].state.tensors[spec.name], map(from_dlpack, own))

        return launch

    def prepare_factor_sums(self) -> FactorSums:
        return self._sum_factors

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        sums = self._kernel.sum_squares(self._context(), _readable(list(tensors)), finite_only)
        return torch.frombuffer(sums, dtype=torch.float64).view(-1, 2)

    def _sum_factors(self, works: Sequence[Work], scalars: Scalars, sums: Factors) -> None:
        described = (
            _SUMS_DESCRIPTION.pack(each.row, each.state.layout.height, each.state.layout.columns) for each in works
        )
        arguments = _readable(([work.grad for work in works], scalars.values[:, SQUARE_GAIN].float(), sums))
        self._kernel.sum_factors(self._context(), b"".join(described), *arguments)

    def _context(self) -> tuple[object, ...]:
        return self._isa, self._threads or torch.get_num_threads(), os.getpid() != _FIRST_PROCESS, _TENSOR_CLASS


def _describe(work: Work) -> bytes:
    state, coding = work.state, work.state.coding
    kind = coding.format_id, len(coding.buffers), coding.weights.id, coding.block_size
    place = state.layout.columns, state.seed, state.stream, state.first, state.row_gap
    whole, row, column = state.place
    window = (whole.matrices, whole.height, whole.columns, row, column) if coding.is_factored else (0,) * 5
    return _DESCRIPTION.pack(*kind, *place, work.row, work.direction is not None, *window)


def _readable(value: Any) -> Any:
    """Tensors, nested in any way, as the kernel can read them."""
    if _TENSOR_CLASS or value is None:
        return value
    if isinstance(value, Tensor):
        return to_dlpack(value)
    return (tuple if isinstance(value, tuple) else list)(map(_readable, value))


def _choose_isa(runnable: Sequence[str]) -> str:
    """`runnable` is what this build holds and this processor can run, best first."""
    forced = os.environ.get("LEANADAM_ISA", "").strip()
    if not forced:
        return runnable[0]
    return one_of("LEANADAM_ISA for this processor", forced.lower().replace("-", ""), runnable)
