"""Which format, weight mode and blocks a parameter gets."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch

from leanadam.formats import FP32, FP64, Format
from leanadam.layout import Layout, Per, TensorSpec
from leanadam.weights import SIXTEEN_BIT, WeightMode

PARAMETER_DTYPES = (torch.float32, torch.float64, *SIXTEEN_BIT)
SMALLEST_BLOCK, LARGEST_BLOCK = 32, 2048

# Biases and norms are a sliver of a model and sensitive, so they keep fp32 state. A longer vector is a flattened model.
_SMALLEST_TENSOR = 4096
_SMALLEST_VECTOR = 2**20
# Shorter rows would spend too much on scales.
_SHORTEST_ROW = 64

_shared_layout = cache(Layout)


class Storage(NamedTuple):
    """What a group asks for. `None` leaves the choice to the library."""

    format: Format
    weights: WeightMode | None
    block_size: int | None
    amsgrad: bool


@dataclass(frozen=True)
class Plan:
    """What one parameter gets. It follows from the global shape, and so is the same on any number of ranks."""

    format: Format
    weights: WeightMode
    block_size: int
    amsgrad: bool

    @cached_property
    def moment_specs(self) -> tuple[TensorSpec, ...]:
        specs = self.format.specs(self.amsgrad)
        if self.block_size == 1:  # a page of one element is its byte
            return tuple(replace(spec, per=Per.ELEMENT) if spec.per is Per.PAGE else spec for spec in specs)
        return specs

    @cached_property
    def paged(self) -> tuple[str, ...]:
        """The names of what is stored in pages."""
        return tuple(spec.name for spec in self.moment_specs if spec.per is Per.PAGE)

    @cached_property
    def has_scales(self) -> bool:
        return any(spec.per is Per.BLOCK for spec in self.moment_specs)

    @cached_property
    def specs(self) -> tuple[TensorSpec, ...]:
        return self.moment_specs + self.weights.specs

    @cached_property
    def tensors_of(self) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
        """Picks the declared tensors out of an entry, in order."""
        return operator.itemgetter(*(spec.name for spec in self.specs))

    @cached_property
    def kernel(self) -> tuple[int, int, bool, int]:
        """The plan as kernels take it."""
        return self.format.id, self.weights.id, self.amsgrad, self.block_size

    def layout(self, shape: tuple[int, ...], local_shape: tuple[int, ...]) -> Layout:
        by_row = self.has_scales and math.prod(shape[1:]) >= _SHORTEST_ROW
        return _shared_layout(local_shape, self.block_size, by_row)


@cache
def make_plan(storage: Storage, shape: tuple[int, ...], dtype: torch.dtype, automatic: WeightMode) -> Plan:
    """`automatic` is the mode that `weights="auto"` stands for."""
    state_format: Format
    if dtype == torch.float64:
        state_format = FP64
    elif math.prod(shape) < (_SMALLEST_VECTOR if len(shape) == 1 else _SMALLEST_TENSOR):
        state_format = FP32
    else:
        state_format = storage.format
    weights = (storage.weights or automatic).serving(dtype)
    return Plan(state_format, weights, state_format.block_size(storage.block_size), storage.amsgrad)
