"""What the planner knows of a model: its tensors' shapes, and a transformer's outline as far as they tell it."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import nn


class Weight(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def on_first_of(self, ranks: int) -> Weight:
        """The first rank's shard, which is the largest."""
        return self._replace(shape=(-(-self.shape[0] // ranks), *self.shape[1:])) if self.shape else self


class Model(NamedTuple):
    weights: tuple[Weight, ...]
    width: int
    layers: int
    vocabulary: int

    @classmethod
    def of(cls, module: nn.Module, dtype: torch.dtype | None) -> Model:
        weights = tuple(
            Weight(tuple(each.shape), (each.is_floating_point() and dtype) or each.dtype, each.requires_grad)
            for each in module.parameters()
        )
        if not any(weight.trains for weight in weights):
            raise ValueError(f"{type(module).__name__} has no parameter that requires a gradient.")
        vocabulary = max(
            (each.num_embeddings for each in module.modules() if isinstance(each, nn.Embedding)), default=0
        )
        # The width is the side that most of the matrices' elements lie along.
        sides: Counter[int] = Counter()
        for weight in weights:
            sides.update(dict.fromkeys(weight.shape[-2:], weight.size))
        width = max(min(sides, key=lambda side: (-sides[side], side), default=1), 1)
        stacked = sum(_layers_in(each, len(weights)) for each in module.modules())
        inner = sum(weight.size for weight in weights if vocabulary not in weight.shape)
        return cls(weights, width, stacked or max(round(inner / (12 * width**2)), 1), vocabulary)

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights)

    @property
    def trainable(self) -> int:
        return sum(weight.size for weight in self.weights if weight.trains)


def _layers_in(module: nn.Module, tensors: int) -> int:
    """A list counts if it holds much of the model, as a list of one layer's experts does not."""
    return len(module) if isinstance(module, nn.ModuleList) and 4 * len(list(module.parameters())) >= tensors else 0
