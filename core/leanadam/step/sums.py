"""Sums of squares that are taken at every step, of tensors that are of the same kinds every time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.backends import Backends
from leanadam.backends.norms import device_of, local_sums, total_norm
from leanadam.tensors.shards import all_reduce, sum_over_shards
from leanadam.tensors.subclasses import is_lazy, is_subclass

_traits = operator.attrgetter("__class__", "dtype", "device", "shape")


class RepeatedSums:
    """Gives `local_sums`. On a GPU it keeps its tables there, and each call overwrites the last one's result."""

    def __init__(self, backends: Backends, finite_only: bool) -> None:
        self._backends, self._finite_only = backends, finite_only
        self._traits: object = None
        self._prepared: Callable[[Sequence[Tensor]], Tensor] | None = None

    def __call__(self, params: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor:
        if tensors and not tensors[0].is_cpu:
            traits = [list(map(trait, tensors)) for trait in (_traits, Tensor.is_contiguous, Tensor._is_zerotensor)]
            if traits != self._traits:
                self._prepared, self._traits = self._prepare(tensors), traits
            if self._prepared:
                return self._prepared(tensors)
        return local_sums(params, tensors, self._backends, self._finite_only)

    def _prepare(self, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Tensor] | None:
        kinds = {(tensor.device, tensor.dtype) for tensor in tensors}
        backends: list[Any] = [self._backends.for_sums(*kind) for kind in kinds]
        is_plain = all(each.is_contiguous() and not (is_subclass(each) or is_lazy(each)) for each in tensors)
        if (
            is_plain
            and len({device for device, _ in kinds}) == 1
            and all(each.takes_device_scalars for each in backends)
        ):
            return backends[0].prepare_sums(tensors, self._finite_only)  # type: ignore[no-any-return]
        return None


class GradientNorm:
    def __init__(self, backends: Backends, process_group: Any) -> None:
        self._backends, self.process_group = backends, process_group
        self._sums = RepeatedSums(backends, finite_only=False)
        self._on_device: dict[torch.device, Tensor] = {}

    def __call__(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> float | Tensor:
        """If a GPU's kernel takes it, it stays there, in one fp64 tensor that every call writes to."""
        sums = self._sums(params, grads)
        if sums.is_cpu or not self._backends.for_sums(sums.device, grads[0].dtype).takes_device_scalars:
            return total_norm(sums, params, self.process_group)
        if (norm := self._on_device.get(sums.device)) is None:
            with torch.inference_mode(False):
                norm = self._on_device[sums.device] = torch.empty((), dtype=torch.float64, device=sums.device)
        torch.sum(sum_over_shards(sums, params)[:, 0], 0, dtype=torch.float64, out=norm)
        if self.process_group is not None:
            norm.copy_(all_reduce(norm, self.process_group, device_of(self.process_group)))
        return norm.sqrt_()

    def evict(self) -> None:
        self.hand_over()
        self._on_device.clear()

    def hand_over(self) -> object:
        """Returns the tables that the last call used, and never touches them again."""
        used, self._sums = self._sums, RepeatedSums(self._backends, finite_only=False)
        return used
