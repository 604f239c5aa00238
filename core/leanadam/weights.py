"""How the fp32 result of a step goes back into a 16-bit parameter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from leanadam.floats import round_to_bf16, round_to_grid
from leanadam.layout import TensorSpec
from leanadam.noise import Noise

SIXTEEN_BIT = (torch.bfloat16, torch.float16)


@dataclass(frozen=True, eq=False)
class WeightMode:
    """Rounds to nearest and keeps nothing, which is also all that wider parameters need."""

    name: str
    id: int
    """Its mark in checkpoints. Never reused."""
    specs: tuple[TensorSpec, ...] = ()

    def load(self, weights: Tensor, stored: Mapping[str, Tensor]) -> Tensor:
        """The weights at working precision."""
        return weights.float() if weights.dtype in SIXTEEN_BIT else weights

    def store(self, values: Tensor, weights: Tensor, stored: Mapping[str, Tensor], noise: Noise) -> None:
        weights.copy_(values)


class Stochastic(WeightMode):
    def store(self, values: Tensor, weights: Tensor, stored: Mapping[str, Tensor], noise: Noise) -> None:
        if weights.dtype == torch.bfloat16:
            weights.copy_(round_to_bf16(values, noise.for_weight()))
        else:
            weights.copy_(round_to_grid(values, noise.for_weight(), mantissa_bits=10, least_normal=2.0**-14))


WIDE = WeightMode("wide", 0)
"""The mode of fp32 and fp64 parameters."""
NEAREST = WeightMode("nearest", 1)
STOCHASTIC = Stochastic("stochastic", 2)

WEIGHT_MODES = {each.name: each for each in (NEAREST, STOCHASTIC)}
"""The values of `weights`, beside `auto`."""

WEIGHT_MODES_BY_ID = {each.id: each for each in (WIDE, *WEIGHT_MODES.values())}
