"""The line that `announce=True` logs, so that a trainer's user sees which optimizer really runs."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from leanadam.options.checks import readable_size
from leanadam.options.keywords import Settings
from leanadam.step.batch import Options
from leanadam.tensors.partitions import Partitions

_LOG = logging.getLogger("leanadam")
_FP32_ADAM_BYTES = 8


class Announcement:
    def __init__(self, settings: Settings, partitions: Partitions) -> None:
        self._settings, self._partitions = settings, partitions
        self._is_due = settings["announce"]
        self._known = 0
        """The tensors that had state after the last step."""

    def after_step(self, optimizer: Any, options: Options) -> None:
        """A step at a rate of zero doesn't count: `torch.distributed.checkpoint` takes one only to create the state."""
        if not self._is_due or all(_is_zero(each.hyperparameters.lr) for each in options.values()):
            return
        before, self._known = self._known, sum(map(bool, optimizer.state.values()))
        if not self._known or before < self._known < self._partitions.count():
            return
        self._is_due = False
        line = self._line(optimizer)  # on every rank, in case reading the state takes them all
        if not _is_distributed() or torch.distributed.get_rank() == 0:
            _LOG.warning(line)  # the least level that is shown by default

    def _line(self, optimizer: Any) -> str:
        memory, placement, gradients = optimizer.memory(), self._settings["placement"], self._settings["gradients"]
        tensors = memory.tensors
        facts = {
            "state": _shares((each.format, each.elements) for each in tensors),
            "weights": _shares((each.weights, each.elements) for each in tensors if each.weights),
            "backend": _shares((each.backend, each.elements) for each in tensors),
            "placement": placement,
            "gradients": gradients if gradients != "keep" else "",
        }
        elements = sum(each.elements for each in tensors)
        held, plain = sum(each.state_bytes for each in tensors), _FP32_ADAM_BYTES * elements
        places = {"host": sum(each.host_bytes for each in tensors), "disk": memory.disk_bytes}
        where = "".join(
            f", {readable_size(size)} of it on the {place}"
            for place, size in places.items()
            if placement != "device" and size * 100 > held
        )
        is_shared = _is_distributed() and torch.distributed.get_world_size() > 1
        change = f"{readable_size(abs(plain - held))} {'less' if held < plain else 'more'} than"
        return (
            f"leanadam runs {type(optimizer).__name__}: "
            f"{', '.join(f'{name} {value}' for name, value in facts.items() if value)}. "
            f"{'On rank 0, its' if is_shared else 'Its'} state for {elements:,} parameters takes "
            f"{readable_size(held)}{where}: {change if abs(plain - held) * 100 > plain else 'as much as'} fp32 Adam's."
        )


def _is_zero(lr: object) -> bool:
    return not isinstance(lr, Tensor) and lr == 0  # a tensor is on a device, and the host won't wait for it


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _shares(sizes: Iterable[tuple[str, int]]) -> str:
    """The most common, and any other that has over 1% of the elements."""
    totals: Counter[str] = Counter()
    for name, size in sizes:
        totals[name] += size
    ranked = totals.most_common()
    others = [f"{size / totals.total():.0%} {name}" for name, size in ranked[1:] if size * 100 > totals.total()]
    return (ranked[0][0] if ranked else "") + (f" ({', '.join(others)})" if others else "")
