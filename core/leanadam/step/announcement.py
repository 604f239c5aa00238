"""The line that `announce=True` logs, so that a trainer's user sees which optimizer really runs."""

from __future__ import annotations

import logging
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from leanadam.options.checks import readable_size
from leanadam.options.groups import members
from leanadam.options.keywords import Settings
from leanadam.step.batch import Options
from leanadam.tensors.partitions import Partitions

_LOG = logging.getLogger("leanadam")
_FP32_ADAM_BYTES = 8
_MOST_LINES = 4

_waiting: weakref.WeakKeyDictionary[Announcement, weakref.ref[Any]] = weakref.WeakKeyDictionary()
"""Those that have not been made yet, with their optimizers."""


class Announcement:
    def __init__(self, settings: Settings, partitions: Partitions) -> None:
        self._settings, self._partitions = settings, partitions
        self._is_due = settings["announce"]
        self._known = 0
        """The tensors that had state after the last step."""

    def begin(self, optimizer: Any) -> None:
        if self._is_due:
            _waiting[self] = weakref.ref(optimizer)

    def after_step(self, optimizer: Any, options: Options) -> None:
        """A step at a rate of zero doesn't count: `torch.distributed.checkpoint` takes one only to create the state."""
        if not self._is_due or all(_is_zero(each.hyperparameters.lr) for each in options.values()):
            return
        before, self._known = self._known, sum(map(bool, optimizer.state.values()))
        if not self._known or before < self._known < self._partitions.count():
            return
        parts = self._parts_of_one(optimizer)
        for each in parts:
            each._is_due = False
            _waiting.pop(each, None)
        line = self._line(list(parts.values()))  # on every rank, in case reading the state takes them all
        if not _is_distributed() or torch.distributed.get_rank() == 0:
            _LOG.warning(line)  # the least level that is shown by default

    def _parts_of_one(self, optimizer: Any) -> dict[Announcement, Any]:
        """Some trainers build the same optimizer for each parameter or layer. One line speaks for them all."""
        parts, taken = {self: optimizer}, {member.param for member in members(optimizer.param_groups)}
        for each, reference in list(_waiting.items()):
            other: Any = reference()
            if type(other) is type(optimizer) and each._settings == self._settings:
                params = {member.param for member in members(other.param_groups)}
                if taken.isdisjoint(params):
                    parts.setdefault(each, other)
                    taken |= params
        return parts if len(parts) > _MOST_LINES else {self: optimizer}

    def _line(self, optimizers: list[Any]) -> str:
        placement, gradients = self._settings["placement"], self._settings["gradients"]
        tensors = [each for optimizer in optimizers for each in optimizer.memory().tensors]
        facts = {
            "state": _shares((each.format, each.elements) for each in tensors),
            "weights": _shares((each.weights, each.elements) for each in tensors if each.weights),
            "backend": _shares((each.backend, each.elements) for each in tensors),
            "placement": placement,
            "gradients": gradients if gradients != "keep" else "",
        }
        elements = sum(each.elements for each in tensors)
        held, plain = sum(each.state_bytes for each in tensors), _FP32_ADAM_BYTES * elements
        places = {"host": sum(each.host_bytes for each in tensors), "disk": sum(each.disk_bytes for each in tensors)}
        where = "".join(
            f", {readable_size(size)} of it on the {place}"
            for place, size in places.items()
            if placement != "device" and size * 100 > held
        )
        is_shared = _is_distributed() and torch.distributed.get_world_size() > 1
        change = f"{readable_size(abs(plain - held))} {'less' if held < plain else 'more'} than"
        count, whose = (f"{len(optimizers):,} of ", "their") if optimizers[1:] else ("", "its")
        return (
            f"leanadam runs {count}{type(optimizers[0]).__name__}: "
            f"{', '.join(f'{name} {value}' for name, value in facts.items() if value)}. "
            f"{f'On rank 0, {whose}' if is_shared else whose.capitalize()} state for {elements:,} parameters takes "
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
