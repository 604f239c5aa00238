"""What the planner knows of a model: its tensors' shapes, and a transformer's outline as far as they tell it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import nn

from leanadam.grouping import ADAM, MATRIX, Kind, kinds_in
from leanadam.tensors.layout import ceil_div

_MOST_PARAMETERS = 10**13


class Weight(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool
    scales: Literal["fp32", "int8"] | None = None
    """Those of a weight that bitsandbytes holds in 4 bits, whose `dtype` is then the one that it is expanded to."""
    kind: Kind = ADAM
    """The keys of its group, under a variant that divides the parameters."""

    @classmethod
    def of(cls, param: nn.Parameter, dtype: torch.dtype | None) -> Weight:
        if packed := getattr(param, "quant_state", None):
            return cls(tuple(packed.shape), dtype or packed.dtype, False, "int8" if packed.nested else "fp32")
        return cls(tuple(param.shape), (param.is_floating_point() and dtype) or param.dtype, param.requires_grad)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.scales is None:
            return self.size * self.dtype.itemsize
        blocks = ceil_div(self.size, 64)
        # Double quantization has an fp32 scale for 256 scales, a table of 256 values and an offset.
        scales = 4 * blocks if self.scales == "fp32" else blocks + 4 * (ceil_div(blocks, 256) + 256 + 1)
        return ceil_div(self.size, 2) + scales + 4 * 16

    def on_first_of(self, ranks: int) -> Weight:
        """The first rank's shard, which is the largest."""
        return self._replace(shape=(-(-self.shape[0] // ranks), *self.shape[1:])) if self.shape else self


class Matrix(NamedTuple):
    """A linear layer, an embedding, a stack of experts or their router."""

    name: str
    position: int
    """Of its weight, among the model's."""
    inputs: int
    outputs: int
    is_hidden: bool
    """Whether it is a linear layer other than the output layer."""
    is_quantizable: bool
    stacked: int = 1
    """How many layers it stands for, each of which gets the whole rank."""


class Model(NamedTuple):
    weights: tuple[Weight, ...]
    width: int
    layers: int
    vocabulary: int
    matrices: tuple[Matrix, ...]

    @classmethod
    def of(cls, module: nn.Module, dtype: torch.dtype | None) -> Model:
        kinds = kinds_in(module)
        weights = tuple(Weight.of(each, dtype)._replace(kind=kinds[each]) for each in module.parameters())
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
        matrices = tuple(_matrices_in(module, weights))
        return cls(weights, width, stacked or max(round(inner / (12 * width**2)), 1), vocabulary, matrices)

    @classmethod
    def typical(cls, count: float, dtype: torch.dtype) -> Model:
        """A transformer of about that many parameters, with a Llama's proportions."""
        if not 1e6 <= count <= _MOST_PARAMETERS:
            raise ValueError(f"A count of {count:.3g} parameters is not a model's, from 1M to 10T: write 125M or 8B.")
        width = max(round((count * 9) ** (1 / 3) / 128), 1) * 128
        vocabulary = min(128256, int(count / 7 / width))
        inner = count - 2 * vocabulary * width
        layers = max(round(inner / (13 * width**2)), 1)
        narrow, wide = width // 4, round((inner / layers / width - 2.5 * width) / 3 / 16) * 16
        layer = {
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (narrow, width),
            "self_attn.v_proj": (narrow, width),
            "self_attn.o_proj": (width, width),
            "mlp.gate_proj": (wide, width),
            "mlp.up_proj": (wide, width),
            "mlp.down_proj": (width, wide),
        }
        hidden = {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
        shapes = {"model.embed_tokens": (vocabulary, width), **hidden, "lm_head": (vocabulary, width)}
        matrices = tuple(
            Matrix(name, position, columns, rows, name in hidden, name in hidden)
            for position, (name, (rows, columns)) in enumerate(shapes.items())
        )
        weights = (
            Weight(shape, dtype, True, kind=MATRIX if name in hidden else ADAM) for name, shape in shapes.items()
        )
        return cls(tuple(weights), width, layers, vocabulary, matrices)

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights)

    @property
    def trainable(self) -> int:
        return sum(weight.size for weight in self.weights if weight.trains)


def _matrices_in(model: nn.Module, weights: tuple[Weight, ...]) -> Iterator[Matrix]:
    """transformers quantizes only plain hidden layers, and not those that the model wants in fp32."""
    positions = {param: position for position, param in enumerate(model.parameters())}
    output = getattr(model, "get_output_embeddings", lambda: None)()
    in_fp32 = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, module in model.named_modules():
        is_conv1d = type(module).__name__ == "Conv1D"  # GPT-2's linear layer, which is stored transposed
        is_linear = is_conv1d or isinstance(module, nn.Linear)
        if (is_linear or isinstance(module, nn.Embedding)) and module.weight in positions:
            position, is_hidden = positions[module.weight], is_linear and module is not output
            is_plain = (is_conv1d or type(module) is nn.Linear) and in_fp32.isdisjoint(name.split("."))
            if len(shape := weights[position].shape) == 2:
                inputs, outputs = shape[::-1] if isinstance(module, nn.Linear) else shape
                yield Matrix(name, position, inputs, outputs, is_hidden, is_hidden and is_plain)
        elif name.endswith((".experts", ".gate")):
            for own, param in module.named_parameters(recurse=False):
                if param.ndim == 3:
                    experts, outputs, inputs = param.shape
                    stacked = experts * (2 if own == "gate_up_proj" else 1)
                    yield Matrix(f"{name}.{own}", positions[param], inputs, outputs, True, False, stacked)
                elif own == "weight" and param.ndim == 2:
                    yield Matrix(name, positions[param], param.shape[1], param.shape[0], True, False)


def _layers_in(module: nn.Module, tensors: int) -> int:
    """A list counts if it holds much of the model, as a list of one layer's experts does not."""
    return len(module) if isinstance(module, nn.ModuleList) and 4 * len(list(module.parameters())) >= tensors else 0
