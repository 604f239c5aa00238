"""Clipping by the global norm. The gradients are not written: the step multiplies them by a factor as it reads them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from leanadam.backends import Backends
from leanadam.backends.norms import total_norm
from leanadam.gradients import GradientSource
from leanadam.step.sums import GradientNorm

Norm = float | Tensor
"""As a tensor it is on a GPU, and reading it takes a wait."""

Demands = list[tuple[float, Norm]]
"""Limits, each with the norm that it is on."""


class _Pending(NamedTuple):
    """A call of `clip_grad_norm_` that the next step is to honour."""

    limit: float
    norm: Norm
    grads: list[weakref.ref[Tensor]]
    versions: list[int]
    earlier: Demands
    """Of the calls before this one on the same gradients, which a later call must not undo."""

    def is_of(self, grads: Sequence[Tensor]) -> bool:
        """False if a step was skipped since, or more was accumulated: the norm must then be taken again."""
        same = all(reference() is grad for reference, grad in zip(self.grads, grads, strict=False))
        return same and self.versions == _versions(grads)


class Clipping:
    def __init__(
        self, max_grad_norm: float | None, process_group: Any, backends: Backends, source: GradientSource
    ) -> None:
        self.max_grad_norm, self.process_group = max_grad_norm, process_group
        self._source = source
        self.take = GradientNorm(backends, process_group)
        self.norm: Norm | None = None
        """The last that was taken."""
        self._pending: _Pending | None = None

    @property
    def is_wanted(self) -> bool:
        """At the next step."""
        return self._pending is not None or self.max_grad_norm is not None

    def use_ranks(self, process_group: Any) -> None:
        self.process_group = self.take.process_group = process_group

    def ask(self, params: Sequence[Tensor], grads: Sequence[Tensor], limit: float) -> Norm:
        """Returns the norm, and has the next step clip to `limit`."""
        norm, last = self._take_norm(params, grads), self._pending
        earlier = [*last.earlier, (last.limit, last.norm)] if last and last.is_of(grads) else []
        self._pending = _Pending(limit, norm, list(map(weakref.ref, grads)), _versions(grads), earlier)
        return norm

    def forget(self) -> None:
        self._pending = None

    def evict(self) -> None:
        """Leaves nothing on the device."""
        self.take.evict()
        self.norm = None if self.norm is None else float(self.norm)
        if pending := self._pending:
            earlier: Demands = [(limit, float(norm)) for limit, norm in pending.earlier]
            self._pending = pending._replace(norm=float(pending.norm), earlier=earlier)

    def demands(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> Demands:
        """What this step must honour. The last norm is the step's."""
        pending, self._pending = self._pending, None
        if pending is None and self.max_grad_norm is None:
            self.norm = self._source.norm_before_clipping(params)
            return [] if self.norm is None else [(math.inf, self.norm)]
        limit = min(pending.limit if pending else math.inf, self.max_grad_norm or math.inf)
        if pending and pending.is_of(grads):
            return [*pending.earlier, (limit, pending.norm)]
        return [(limit, self._take_norm(params, grads))]

    def _take_norm(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> Norm:
        squares = self._source.squares(params)
        self.norm = self.take(params, grads) if squares is None else total_norm(squares, params, self.process_group)
        return self.norm


def clip_factor(demands: Demands) -> float | None:
    """What the gradients are multiplied by, as under torch's `clip_grad_norm_`, or `None` to skip the step."""
    read = [(limit, float(norm)) for limit, norm in demands]
    if read and not math.isfinite(read[-1][1]):
        return None
    return min([1.0, *(limit / (norm + 1e-6) for limit, norm in read)])


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
