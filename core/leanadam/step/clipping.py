"""Clipping by the global norm. The gradients are not written: the step multiplies them by a factor as it reads them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from leanadam.backends import Backends
from leanadam.backends.norms import local_sums, total_norm


class _Pending(NamedTuple):
    """A call of `clip_grad_norm_` that the next step is to honour."""

    limit: float
    norm: float
    grads: list[weakref.ref[Tensor]]
    versions: list[int]
    earlier_factor: float
    """Of the calls before this one on the same gradients, which a later call must not undo."""

    @property
    def factor(self) -> float:
        return min(self.earlier_factor, _factor(self.limit, self.norm))

    def is_of(self, grads: Sequence[Tensor]) -> bool:
        """False if a step was skipped since, or more was accumulated: the norm must then be taken again."""
        same = all(reference() is grad for reference, grad in zip(self.grads, grads, strict=False))
        return same and self.versions == _versions(grads)


class Clipping:
    def __init__(self, max_grad_norm: float | None, process_group: Any, backends: Backends) -> None:
        self.max_grad_norm, self.process_group, self._backends = max_grad_norm, process_group, backends
        self.norm: float | None = None
        """The last that was taken."""
        self._pending: _Pending | None = None

    def ask(self, params: Sequence[Tensor], grads: Sequence[Tensor], limit: float) -> float:
        """Returns the norm, and has the next step clip to `limit`."""
        norm = self._take_norm(params, grads)
        earlier = self._pending.factor if self._pending and self._pending.is_of(grads) else 1.0
        self._pending = _Pending(limit, norm, list(map(weakref.ref, grads)), _versions(grads), earlier)
        return norm

    def share_norm(self, norm: float) -> None:
        """Has what was asked go by the norm of more gradients than this optimizer's."""
        self._pending = self._pending and self._pending._replace(norm=norm)

    def forget(self) -> None:
        self._pending = None

    def factor(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> float | None:
        """What this step's gradients are multiplied by, or `None` to skip the step."""
        pending, self._pending = self._pending, None
        if pending is None and self.max_grad_norm is None:
            self.norm = None
            return 1.0
        if pending and not pending.is_of(grads):
            pending = pending._replace(norm=self._take_norm(params, grads), earlier_factor=1.0)
        norm = pending.norm if pending else self._take_norm(params, grads)
        factor = min(pending.factor if pending else 1.0, _factor(self.max_grad_norm or math.inf, norm))
        return factor if math.isfinite(norm) else None

    def _take_norm(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> float:
        self.norm = total_norm(local_sums(params, grads, self._backends, False), params, self.process_group)
        return self.norm


def _factor(limit: float, norm: float) -> float:
    return min(limit / (norm + 1e-6), 1.0)  # as torch's clip_grad_norm_


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
