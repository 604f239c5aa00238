"""The `native` backend: hands tensors to the CPU kernel through DLPack, so that it can check them without torch."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from leanadam.backends.base import Launch, Scalars, Work
from leanadam.formats.coding import Coding
from leanadam.options.checks import one_of
from leanadam.rules import Rule

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_PAGED_ELEMENTS = 2**24  # in one call, since old pages and new ones exist together until it returns

# Without this interface each tensor costs a capsule, which only many small tensors will notice.
_TENSOR_CLASS = Tensor if "dlpack_exchange_api" in repr(getattr(Tensor, "__dlpack_c_exchange_api__", "")) else None


class NativeBackend:
    """Raises ImportError if the kernel was not built or does not load."""

    takes_batches, takes_device_scalars = True, False

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._kernel: Any = importlib.import_module("leanadam._native")
        self._isa = _choose_isa(self._kernel.instruction_sets())
        self.name = f"native ({self._isa})"

    def most_elements(self, coding: Coding, device: torch.device) -> int | None:
        return _PAGED_ELEMENTS if coding.resized else None

    def prepare(self, rule: Rule, works: Sequence[Work]) -> Launch:
        return self._launch

    def _thread_count(self) -> int:
        return self._threads or torch.get_num_threads()

    def _launch(self, works: Sequence[Work], scalars: Scalars) -> None:
        capsules = iter(self._run(works, scalars))
        for state in (work.state for work in works if work.state.coding.resized):
            for index in range(state.layout.blocks_per_row):
                for name in state.coding.resized:
                    state.tensors[name][index] = from_dlpack(next(capsules))

    def _run(self, works: Sequence[Work], scalars: Scalars) -> list[Any]:
        requests: list[tuple[Any, ...]] = []
        for weights, grad, state, row in works:
            coding, (values, count) = state.coding, scalars.rows[row]
            tensors = coding.tensors_of(
                {**state.tensors, **{name: list(state.tensors[name]) for name in coding.resized}}
            )
            kind = coding.format_id, coding.weights.id, len(coding.buffers) > 1, coding.block_size, state.layout.columns
            counter = state.seed, state.stream, count, state.first, state.row_gap
            requests.append((weights, grad, tensors, *kind, *counter, (*values[3:], *values[:2], bool(values[2]))))
        if _TENSOR_CLASS is None:
            requests = [(*_as_capsules(request[:3]), *request[3:]) for request in requests]
        return list(self._kernel.update(self._isa, self._thread_count(), _TENSOR_CLASS, requests))

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        items = list(tensors) if _TENSOR_CLASS else _as_capsules(list(tensors))
        sums = self._kernel.sum_squares(self._isa, self._thread_count(), _TENSOR_CLASS, items, finite_only)
        return torch.tensor(sums, dtype=torch.float64, device="cpu").view(-1, 2)


def _as_capsules(value: Any) -> Any:
    return to_dlpack(value) if isinstance(value, Tensor) else type(value)(map(_as_capsules, value))


def _choose_isa(runnable: Sequence[str]) -> str:
    """`runnable` is what this build holds and this processor can run, best first."""
    forced = os.environ.get("LEANADAM_ISA", "").strip()
    if not forced:
        return runnable[0]
    return one_of("LEANADAM_ISA for this processor", forced.lower().replace("-", ""), runnable)
