"""How the fp32 result of a step goes back into a 16-bit parameter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from leanadam.tensors.floats import (
    HALF,
    INFINITY,
    SIGN,
    bf16_from_bits,
    bf16_to_bits,
    from_bits,
    low_bits,
    round_to_bf16,
    tamed_bits,
    to_bits,
)
from leanadam.tensors.noise import Noise
from leanadam.tensors.specs import TensorSpec

SIXTEEN_BIT = (torch.bfloat16, torch.float16)


@dataclass(frozen=True, eq=False)
class WeightMode:
    """Rounds to nearest and keeps nothing, which is also all that wider parameters need."""

    name: str
    id: int
    """Its mark in checkpoints. Never reused."""
    specs: tuple[TensorSpec, ...] = ()

    def serving(self, dtype: torch.dtype) -> WeightMode:
        """The mode that a parameter of `dtype` gets when this one is asked for."""
        return self if dtype in SIXTEEN_BIT else WIDE

    def load(self, weights: Tensor, stored: Mapping[str, Tensor]) -> Tensor:
        """The weights at working precision."""
        return weights.float() if weights.dtype in SIXTEEN_BIT else weights

    def store(self, values: Tensor, weights: Tensor, stored: Mapping[str, Tensor], noise: Noise) -> None:
        weights.copy_(values)
        self.keep_rest(values, weights, stored, noise)

    def keep_rest(self, values: Tensor, weights: Tensor, stored: Mapping[str, Tensor], noise: Noise) -> None:
        """Stores what `weights`, which are already rounded, lack of `values`."""


class Stochastic(WeightMode):
    def store(self, values: Tensor, weights: Tensor, stored: Mapping[str, Tensor], noise: Noise) -> None:
        rounding = round_to_bf16 if weights.dtype == torch.bfloat16 else HALF.round
        weights.copy_(rounding(values, noise.for_weight()))


class Kahan(WeightMode):
    """Keeps the rounding error, and adds it back at the next step (Kahan, 1965; Zamirai et al., 2020).

    The error is bf16 even for fp16 weights, in which it would underflow.
    """

    def load(self, weights: Tensor, stored: Mapping[str, Tensor]) -> Tensor:
        values, error, limits = weights.float(), stored["compensation"].float(), torch.finfo(weights.dtype)
        # An error over half the spacing belongs to a weight that has since been replaced.
        half_spacing = from_bits(to_bits(values) & INFINITY).clamp(min=limits.tiny) * (limits.eps / 2)
        return torch.where(error.abs() <= half_spacing, values + error, values)

    def keep_rest(self, values: Tensor, weights: Tensor, stored: Mapping[str, Tensor], noise: Noise) -> None:
        stored["compensation"].copy_(round_to_bf16(values - weights.float(), noise.for_weight()))


class Remainder(WeightMode):
    """Keeps the next bits of the fp32 pattern, as a signed remainder (after TransformerEngine and FlashOptim).

    Unlike a master copy, a remainder can't revert weights that were changed from outside.
    """

    def serving(self, dtype: torch.dtype) -> WeightMode:
        return KAHAN if dtype == torch.float16 else super().serving(dtype)  # fp16 is not the upper half of fp32

    def load(self, weights: Tensor, stored: Mapping[str, Tensor]) -> Tensor:
        bits = bf16_to_bits(weights)
        magnitude = bits & ~SIGN
        # Under a weight that was pruned to zero, or is not finite, a remainder would wrap into another kind of value.
        remainder = (self._remainder(stored).int() << self._dropped).masked_fill(
            (magnitude == 0) | (magnitude >= INFINITY), 0
        )
        return from_bits(bits + remainder)

    def store(self, values: Tensor, weights: Tensor, stored: Mapping[str, Tensor], noise: Noise) -> None:
        bits = self._rounded(values, noise)
        weights.copy_(bf16_from_bits(bits + 0x8000))
        remainder = self._remainder(stored)
        remainder.copy_(low_bits(bits >> self._dropped, remainder.dtype))

    def keep_rest(self, values: Tensor, weights: Tensor, stored: Mapping[str, Tensor], noise: Noise) -> None:
        rest = (self._rounded(values, noise) - bf16_to_bits(weights)).clamp(-0x8000, 0x7FFF)
        self._remainder(stored).copy_(rest >> self._dropped)

    @property
    def _dropped(self) -> int:
        return 16 - 8 * self.specs[0].width

    def _remainder(self, stored: Mapping[str, Tensor]) -> Tensor:
        return stored[self.specs[0].name].view(torch.int8 if self._dropped else torch.int16)

    def _rounded(self, values: Tensor, noise: Noise) -> Tensor:
        return tamed_bits(values) + (noise.for_weight() & 0xFF if self._dropped else 0)


WIDE = WeightMode("wide", 0)
"""The mode of fp32 and fp64 parameters."""
NEAREST = WeightMode("nearest", 1)
STOCHASTIC = Stochastic("stochastic", 2)
KAHAN = Kahan("kahan", 3, (TensorSpec("compensation", torch.bfloat16),))
RESIDUAL = Remainder("residual", 4, (TensorSpec("residual", torch.uint8),))
EXACT = Remainder("exact", 5, (TensorSpec("remainder", torch.uint8, width=2),))

WEIGHT_MODES = {each.name: each for each in (NEAREST, STOCHASTIC, KAHAN, RESIDUAL, EXACT)}
"""The values of `weights`, beside `auto`."""

WEIGHT_MODES_BY_ID = {each.id: each for each in (WIDE, *WEIGHT_MODES.values())}
