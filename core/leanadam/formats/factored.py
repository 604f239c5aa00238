"""The formats of a `Factored` buffer. They differ in how they keep its momentum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from leanadam.formats.base import Format
from leanadam.formats.blocks import GREATEST_RATIO, LEAST_SCALE, BlockNoise, join_blocks, split_blocks
from leanadam.formats.buffers import AdamPair, Buffer, Buffers, Factored
from leanadam.formats.codecs import HEADROOM, rough_root
from leanadam.formats.dense import rounded_to_bf16
from leanadam.formats.factors import FACTORS, column_factors, second_moment
from leanadam.formats.integers import INT4, INT8, UNIT
from leanadam.formats.nibbles import NibblesSpec
from leanadam.tensors.floats import bf16_from_bits, from_bits, to_bits
from leanadam.tensors.noise import Noise
from leanadam.tensors.specs import TensorSpec

if TYPE_CHECKING:
    from leanadam.formats.stored import Stored

_GREATEST_LEAP = 16.0


class FactoredFormat(Format):
    """`encode` stores the momentum alone, since factors can't be had from one tile. They must be in place by then."""

    def limit_converted(self, moments: Sequence[Tensor], tile: Stored) -> Sequence[Tensor]:
        """Where the factors give far less than the second moment was, the first shrinks too, or steps would leap."""
        room = _second_moment(tile) * _GREATEST_LEAP
        limited = torch.where(moments[1] <= room, moments[0], moments[0] * (room / moments[1]).sqrt())
        return limited.nan_to_num(0, 0, 0), moments[1]

    def obstacle(self, moments: Sequence[Tensor], buffer: Buffer) -> str | None:
        return INT8.obstacle(moments, buffer)

    def damage(self, tile: Stored) -> str | None:
        for spec in (spec for spec in tile.coding.moment_specs if spec.is_shared or spec.per_block):
            if not ((tile.tensors[spec.name] >= 0) & (tile.tensors[spec.name] < torch.inf)).all():
                return f"'{spec.name}' holds a negative or non-finite value"
        return None


@dataclass(frozen=True, eq=False)
class FactoredFloats(FactoredFormat):
    dtype: torch.dtype

    def specs(self, buffers: Buffers) -> tuple[TensorSpec, ...]:
        return TensorSpec(f"exp_avg_{self.name}", self.dtype, moments=("exp_avg",)), *FACTORS

    def decode(self, tile: Stored, noise: Noise) -> list[Tensor]:
        return [tile.tensors[f"exp_avg_{self.name}"].float(), _second_moment(tile)]

    def encode(self, moments: Sequence[Tensor], tile: Stored, noise: Noise) -> None:
        (exp_avg,) = rounded_to_bf16(moments[:1], noise) if self.dtype is torch.bfloat16 else moments[:1]
        tile.tensors[f"exp_avg_{self.name}"].copy_(exp_avg)


@dataclass(frozen=True, eq=False)
class FactoredIntegers(FactoredFormat):
    """Keeps the momentum over a rough root of its column's factor, on a linear grid with a replayed dither.

    A block lies within one row, so its scale stands for the row's factor. The codes thus hold about what the step
    needs, `exp_avg / sqrt(exp_avg_sq)`. Code 0 is an exact zero, which a dither could not give.
    """

    bits: int
    default_block_size: int
    unfactored: Format

    @property
    def limit(self) -> int:
        """The grid reaches this many steps to either side."""
        return (1 << self.bits - 1) - 1

    def largest_decay(self, buffer: Buffer) -> float:
        return self.unfactored.largest_decay(AdamPair())

    def block_size(self, requested: int | None) -> int:
        return requested or self.default_block_size

    def specs(self, buffers: Buffers) -> tuple[TensorSpec, ...]:
        codes = (NibblesSpec if self.bits == 4 else TensorSpec)(f"exp_avg_{self.name}", torch.uint8, 1, ("exp_avg",))
        return codes, TensorSpec("exp_avg_steps", torch.bfloat16, 1, ("exp_avg",), per_block=True), *FACTORS

    def decode(self, tile: Stored, noise: Noise) -> list[Tensor]:
        codes_spec, steps_spec, *_ = tile.coding.specs
        codes = split_blocks(codes_spec.for_each_element(tile.tensors[codes_spec.name], tile.layout).int(), tile)
        fixed = (((codes - (self.limit + 1)) << 24) | BlockNoise(noise, tile).for_exp_avg()) - UNIT // 2
        ratios = fixed.float() * (tile.tensors[steps_spec.name].float()[:, None] * (1 / UNIT))
        return [join_blocks(ratios.masked_fill(codes == 0, 0), tile) * _roots(tile), _second_moment(tile)]

    def encode(self, moments: Sequence[Tensor], tile: Stored, noise: Noise) -> None:
        codes_spec, steps_spec, *_ = tile.coding.specs
        ratios = split_blocks(moments[0] * _roots(tile).reciprocal(), tile).clamp(-GREATEST_RATIO, GREATEST_RATIO)
        wanted = ratios.abs().amax(1, keepdim=True) * (HEADROOM / self.limit)
        steps = ((to_bits(wanted) + 0xFFFF) & -0x10000).masked_fill(wanted < LEAST_SCALE, 0)  # rounded up to bf16
        inverse = from_bits(steps).reciprocal().masked_fill(steps == 0, 0)
        fixed = (ratios * (inverse * UNIT)).int() + (UNIT - 1 - BlockNoise(noise, tile).for_exp_avg())
        codes = ((fixed >> 24) + (self.limit + 1)).masked_fill(ratios == 0, 0)
        tile.tensors[codes_spec.name].copy_(codes_spec.packed(join_blocks(codes, tile), tile.layout))
        tile.tensors[steps_spec.name].copy_(bf16_from_bits(steps).view(-1))


def _second_moment(tile: Stored) -> Tensor:
    return second_moment(tile.tensors, tile.place, tile.layout)


def _roots(tile: Stored) -> Tensor:
    return rough_root(to_bits(column_factors(tile.tensors, tile.place, tile.layout)))


FACTORED: dict[str, FactoredFormat] = {
    "fp32": FactoredFloats("factored_fp32", {Factored: 18}, torch.float32),
    "bf16": FactoredFloats("factored_bf16", {Factored: 19}, torch.bfloat16),
    "int8": FactoredIntegers("factored_int8", {Factored: 20}, 8, 256, INT8),
    "int4": FactoredIntegers("factored_int4", {Factored: 21}, 4, 64, INT4),
}
"""By the `state` that asks for each."""
