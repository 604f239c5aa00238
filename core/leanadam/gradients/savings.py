"""Notices when taking gradients one by one saves nothing, because they all existed before the first was taken."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from leanadam.tensors.shards import local

_MOST_SHARE = 0.9
_LEAST_COUNT = 8  # one layer makes a few gradients together, which is no fault


class Savings:
    """Watches one backward pass. If a device's allocated memory is the same from one hook to the next, no work was done
    in between, and both gradients were there at once. The CPU has no such figure, and isn't judged.
    """

    def __init__(self, mode: str) -> None:
        self._mode, self._has_judged = mode, False
        self._allocated: int | None = None
        self._runs: list[list[int]] = []
        """The sizes of gradients that were there at once."""

    @contextlib.contextmanager
    def taking(self, param: Tensor) -> Iterator[None]:
        if self._has_judged:
            yield
            return
        if self._allocated is None or self._allocated != _allocated(param.device):
            self._runs.append([])
        self._runs[-1].append(local(param).numel())
        yield
        self._allocated = _allocated(param.device)

    def judge(self) -> None:
        runs, self._runs, self._allocated = self._runs, [], None
        self._has_judged |= bool(runs)
        if any(len(run) >= _LEAST_COUNT and sum(run) > _MOST_SHARE * sum(map(sum, runs)) for run in runs):
            warnings.warn(
                f"{self._mode} saves no memory here: the backward pass made nearly all gradients before it handed over "
                "the first. Apply torch.compile and fully_shard to each layer, and not only to the whole model.",
                RuntimeWarning,
                stacklevel=2,
            )


def _allocated(device: torch.device) -> int | None:
    measure = getattr(torch.get_device_module(device), "memory_allocated", None)
    return measure(device) if measure else None
