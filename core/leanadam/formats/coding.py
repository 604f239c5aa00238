"""Which format, weight mode and blocks a parameter gets."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch

from leanadam.formats.base import Format
from leanadam.formats.buffers import AdamPair, Buffers, Factored, moment_names
from leanadam.formats.dense import FP32, FP64
from leanadam.formats.factored import FACTORED
from leanadam.formats.factors import row_dims_of
from leanadam.tensors.layout import Layout
from leanadam.tensors.specs import TensorSpec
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
    buffers: Buffers
    at_any_size: bool = False
    """Whether a small tensor gets `format` too."""
    factors_embeddings: bool = False

    def for_embeddings(self) -> Storage:
        """For a model's token embeddings and its head."""
        return self if self.factors_embeddings else self.overridden(self.format)

    def overridden(self, state_format: Format) -> Storage:
        """For a parameter that has a format of its own, which holds its moments whole."""
        buffers = (AdamPair(),) if isinstance(self.buffers[0], Factored) else self.buffers
        return self._replace(format=state_format, buffers=buffers)


@dataclass(frozen=True)
class Coding:
    """What one parameter gets. It follows from the global shape, and so is the same on any number of ranks."""

    format: Format
    weights: WeightMode
    block_size: int
    buffers: Buffers

    @cached_property
    def format_id(self) -> int:
        return self.format.ids[type(self.buffers[0])]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of the moments."""
        return moment_names(self.buffers)

    @property
    def moment_dtype(self) -> torch.dtype:
        """Of decoded moments."""
        return torch.float64 if self.format is FP64 else torch.float32

    @cached_property
    def moment_specs(self) -> tuple[TensorSpec, ...]:
        specs = self.format.specs(self.buffers)
        return tuple(spec.spread() for spec in specs) if self.block_size == 1 else specs

    @cached_property
    def specs(self) -> tuple[TensorSpec, ...]:
        return self.moment_specs + self.weights.specs

    @cached_property
    def resized(self) -> tuple[str, ...]:
        """The names of the values whose size changes at each step."""
        return tuple(spec.name for spec in self.specs if spec.resizes)

    @cached_property
    def is_factored(self) -> bool:
        return isinstance(self.buffers[0], Factored)

    @cached_property
    def has_scales(self) -> bool:
        return any(spec.per_block and not spec.resizes for spec in self.format.specs(self.buffers))

    @cached_property
    def tensors_of(self) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
        """Picks the declared values out of a mapping, in order."""
        pick = operator.itemgetter(*(spec.name for spec in self.specs))
        return pick if len(self.specs) > 1 else lambda tensors: (pick(tensors),)

    def layout(self, shape: tuple[int, ...], local_shape: tuple[int, ...]) -> Layout:
        if self.is_factored:
            if (row_dims := row_dims_of(shape)) is None:
                raise ValueError(f"its state is factored, which that of a tensor of shape {shape} never is")
            return _shared_layout(local_shape, self.block_size, True, row_dims)
        by_row = self.has_scales and math.prod(shape[1:]) >= _SHORTEST_ROW
        return _shared_layout(local_shape, self.block_size, by_row)


@cache
def choose_coding(
    storage: Storage, shape: tuple[int, ...], dtype: torch.dtype, automatic: WeightMode, is_flattened: bool = False
) -> Coding:
    """`automatic` is the mode that `weights="auto"` stands for. A flattened vector may be part of any tensor."""
    state_format: Format
    smallest = _SMALLEST_VECTOR if len(shape) == 1 and not is_flattened else _SMALLEST_TENSOR
    if dtype == torch.float64:
        state_format = FP64
    elif math.prod(shape) < smallest and not storage.at_any_size:
        state_format = FP32
    else:
        state_format = storage.format
    weights, buffers = (storage.weights or automatic).serving(dtype), storage.buffers
    if isinstance(buffers[0], Factored):
        if dtype != torch.float64 and math.prod(shape) >= smallest and row_dims_of(shape):
            state_format = FACTORED[state_format.name]
        else:
            buffers = (AdamPair(),)
    return Coding(state_format, weights, state_format.block_size(storage.block_size), buffers)
