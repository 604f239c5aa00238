"""What the planner knows of a model: its tensors' shapes, and a transformer's outline as far as they tell it."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

_MOST_PARAMETERS = 10**13


class Weight(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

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
        if (count := sum(weight.size for weight in weights)) > _MOST_PARAMETERS:
            raise ValueError(f"{type(module).__name__} has {count:.3g} parameters, and the planner takes at most 10T.")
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

    @classmethod
    def typical(cls, count: float, dtype: torch.dtype) -> Model:
        """A transformer of about that many parameters, with a Llama's proportions."""
        if not 1e6 <= count <= _MOST_PARAMETERS:
            raise ValueError(f"A count of {count:.3g} parameters is not a model's, from 1M to 10T: write 125M or 8B.")
        width = max(round((count * 9) ** (1 / 3) / 128), 1) * 128
        vocabulary = min(128256, int(count / 7 / width))
        inner = count - 2 * vocabulary * width
        layers = max(round(inner / (13 * width**2)), 1)
        embedding = Weight((vocabulary, width), dtype, True)
        matrix = Weight((round(inner / layers / width / 4), width), dtype, True)
        return cls((embedding, *[matrix] * (4 * layers), embedding), width, layers, vocabulary)

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights)

    @property
    def trainable(self) -> int:
        return sum(weight.size for weight in self.weights if weight.trains)


def _layers_in(module: nn.Module, tensors: int) -> int:
    """A list counts if it holds much of the model, as a list of one layer's experts does not."""
    return len(module) if isinstance(module, nn.ModuleList) and 4 * len(list(module.parameters())) >= tensors else 0
