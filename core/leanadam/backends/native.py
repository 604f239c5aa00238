"""The `native` backend: hands tensors to the CPU kernel through DLPack, so that it can check them without torch."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from leanadam.backends.base import Work
from leanadam.choices import one_of
from leanadam.formats.lossless import PAGE
from leanadam.layout import longest_page

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_PAGES_A_CALL = 64
_ROOM = longest_page(PAGE) + 8  # the kernel writes eight bytes at a time

# Without this interface each tensor costs a capsule, which only many small tensors will notice.
_TENSOR_CLASS = Tensor if "dlpack_exchange_api" in repr(getattr(Tensor, "__dlpack_c_exchange_api__", "")) else None


class NativeBackend:
    """Raises ImportError if the kernel was not built or does not load."""

    def __init__(self) -> None:
        self._kernel: Any = importlib.import_module("leanadam._native")
        self._isa = _choose_isa(self._kernel.instruction_sets())
        self.name = f"native ({self._isa})"

    def update(self, batch: Sequence[Work]) -> None:
        self._run([_request(work) for work in batch if not work.state.plan.paged])
        pages = (work.cut(tile) for work in batch if work.state.plan.paged for tile in work.state.tiles(PAGE))
        spare = None
        while some := list(islice(pages, _PAGES_A_CALL)):
            spare = torch.empty(_PAGES_A_CALL, 3, _ROOM, dtype=torch.uint8, device="cpu") if spare is None else spare
            self._update_pages(some, spare)

    def _update_pages(self, batch: Sequence[Work], spare: Tensor) -> None:
        """The kernel can't know a page's new length beforehand, so it writes to `spare`, and pages are cut from that."""
        requests = []
        for work, room in zip(batch, spare, strict=False):
            state = work.state
            tensors = {**state.tensors, **{name: state.tensors[name][0] for name in state.plan.paged}}
            requests.append(_request(work._replace(state=state._replace(tensors=tensors)), room))
        for work, room, lengths in zip(batch, spare, self._run(requests), strict=False):
            for index, name in enumerate(work.state.plan.paged):
                work.state.tensors[name][0] = room[index, : lengths[index]].clone()

    def _run(self, requests: list[tuple[Any, ...]]) -> list[tuple[int, int, int]]:
        if _TENSOR_CLASS is None:
            requests = [(to_dlpack(r[0]), to_dlpack(r[1]), tuple(map(to_dlpack, r[2])), *r[3:]) for r in requests]
        lengths: list[tuple[int, int, int]] = self._kernel.update(self._isa, torch.get_num_threads(), _TENSOR_CLASS, requests)
        return lengths

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        items = list(tensors if _TENSOR_CLASS else map(to_dlpack, tensors))
        sums = self._kernel.sum_squares(self._isa, torch.get_num_threads(), _TENSOR_CLASS, items, finite_only)
        return torch.tensor(sums, dtype=torch.float64, device="cpu").view(-1, 2)


def _request(work: Work, *spare: Tensor) -> tuple[Any, ...]:
    weights, grad, (plan, layout, tensors, seed, stream, step, first), scalars = work
    return weights, grad, plan.tensors_of(tensors) + spare, *plan.kernel, layout.columns, seed, stream, step, first, scalars


def _choose_isa(runnable: Sequence[str]) -> str:
    """`runnable` is what this build holds and this processor can run, best first."""
    forced = os.environ.get("LEANADAM_ISA", "").strip()
    if not forced:
        return runnable[0]
    return one_of("LEANADAM_ISA for this processor", forced.lower().replace("-", ""), runnable)
