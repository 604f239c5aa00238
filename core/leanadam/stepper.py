"""One step, in the order that keeps refusals harmless: check everything, take the norm, allocate, update."""

from __future__ import annotations

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam import rules
from leanadam.backends import Backend, Backends, Work
from leanadam.norms import gradient_norm
from leanadam.placement import Placement
from leanadam.plan import PARAMETER_DTYPES
from leanadam.sharding import local
from leanadam.slots import Intake, Member, Slots, State, members
from leanadam.subclasses import is_subclass, plain

Groups = Sequence[Mapping[str, Any]]


class Stepper:
    """Holds all that an optimizer changes beside its state and groups, since wrappers hide its own attributes."""

    def __init__(self, backend: str, max_grad_norm: float | None, process_group: Any) -> None:
        self._backends = Backends(backend)
        self._placement = Placement()
        self.slots = Slots(self._backends, self._placement)
        self._max_grad_norm = max_grad_norm
        self._process_group = process_group
        self._pending_clip: tuple[float, float] | None = None

    def clip_next_step(self, groups: Groups, max_norm: float) -> float:
        norm = self._norm(*_with_gradients(groups))
        self._pending_clip = norm, max_norm
        return norm

    def forget_clipping(self) -> None:
        self._pending_clip = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, groups: Groups, state: State) -> None:
        active, grads = _with_gradients(groups)
        found = [self.slots.find(member, state.get(member.param)) for member in active]
        clip = self._clip_factor(active, grads)
        if clip is None:
            warnings.warn("leanadam skipped a step: the gradient norm is not finite.", RuntimeWarning, stacklevel=2)
            return
        slots = [
            self.slots.admit(member, slot, state) if isinstance(slot, Intake) else slot
            for member, slot in zip(active, found, strict=True)
        ]

        coefficients = functools.cache(rules.coefficients)
        batches: dict[Backend, list[Work]] = defaultdict(list)
        counters = []
        for (param, options, _, _), grad, slot in zip(active, grads, slots, strict=True):
            entry = state[param]
            counters.append(entry["step"])
            stored = slot.stored(entry, options.seed)
            weights, grad = (local(param), local(grad, like=param)) if slot.shard.distributed else (param, grad)
            work = Work(weights, grad, stored, coefficients(options.hyperparameters, stored.step + 1, clip))
            if slot.subclass or is_subclass(grad):
                self._update_subclass(slot.backend, work)
            else:
                batches[slot.backend].append(work)
        for backend, batch in batches.items():
            self._placement.update(backend, batch)

        if active:
            torch._foreach_add_(counters, [torch.ones((), dtype=torch.int64, device="cpu")] * len(counters))
            torch.autograd.graph.increment_version([member.param for member in active])

    def _update_subclass(self, backend: Backend, work: Work) -> None:
        weights = plain(work.weights)
        self._placement.update(backend, [work._replace(weights=weights, grad=plain(work.grad))])
        if weights is not work.weights and work.coefficients.moves_weights:
            work.weights.copy_(weights)

    def _norm(self, active: Sequence[Member], grads: Sequence[Tensor]) -> float:
        return gradient_norm([member.param for member in active], grads, self._backends, self._process_group)

    def _clip_factor(self, active: Sequence[Member], grads: Sequence[Tensor]) -> float | None:
        """What gradients are multiplied by, or `None` to skip the step."""
        pending, self._pending_clip = self._pending_clip, None
        if pending is None and self._max_grad_norm is None:
            return 1.0
        norm, limit = pending or (self._norm(active, grads), math.inf)
        limit = min(limit, self._max_grad_norm or math.inf)
        return min(limit / (norm + 1e-6), 1.0) if math.isfinite(norm) else None  # as torch's clip_grad_norm_


def _with_gradients(groups: Groups) -> tuple[list[Member], list[Tensor]]:
    active, grads = [], []
    for member in members(groups):
        grad = member.param.grad
        if grad is None:
            continue
        if grad.layout is not torch.strided or grad.dtype not in PARAMETER_DTYPES or grad.shape != member.param.shape:
            with member.named_in_errors():
                raise RuntimeError(_gradient_fault(grad))
        active.append(member)
        grads.append(grad)
    return active, grads


def _gradient_fault(grad: Tensor) -> str:
    if grad.layout is not torch.strided:
        return "leanadam does not support sparse gradients: pass sparse=False, or give it to torch.optim.SparseAdam"
    if grad.dtype not in PARAMETER_DTYPES:
        return f"leanadam does not support {grad.dtype} gradients: use torch.optim, or torch.view_as_real if complex"
    return f"its gradient has shape {tuple(grad.shape)}: set .grad to None after resizing a parameter"
