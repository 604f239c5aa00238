"""What the block formats share: a block of elements has a code for each, and two words of scales for all.

A block format is a codec for each kind of buffer. The codecs here are put together from grids, which turn single values
into codes and back. `integers.py` and `small_floats.py` have the grids.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from leanadam.formats.base import Format
from leanadam.formats.buffers import AdamPair, Buffer, Buffers
from leanadam.tensors.floats import from_bits, low_bits
from leanadam.tensors.noise import Noise
from leanadam.tensors.specs import TensorSpec

if TYPE_CHECKING:
    from leanadam.formats.stored import Stored

# Between these bounds a decoded value is never zero or subnormal, and no reciprocal overflows.
LEAST_PEAK, GREATEST_PEAK = 2.0**-90, 2.0**120
LEAST_SCALE, GREATEST_RATIO = 2.0**-100, 2.0**100

GAP_BITS = 20


class Codec(Protocol):
    """One kind of buffer in one format. Codes come and go as int32, with one block to a row."""

    @property
    def largest_decay(self) -> float: ...

    def specs(self, buffer: Buffer, format_name: str) -> tuple[TensorSpec, ...]:
        """Its tensors of codes, and last its scales."""

    def decode(self, codes: Sequence[Tensor], scales: Tensor, noise: BlockNoise) -> list[Tensor]: ...

    def encode(self, moments: Sequence[Tensor], noise: BlockNoise) -> tuple[list[Tensor], Tensor]:
        """The codes, and the scales."""

    def limit_outliers(self, moments: Sequence[Tensor], old_scales: Tensor) -> list[Tensor]: ...

    def is_sound(self, scales: Tensor) -> Tensor:
        """For each block, whether its scales decode to finite values."""


@dataclass(frozen=True)
class BlockNoise:
    """A tile's random bits, with one block to a row."""

    noise: Noise
    tile: Stored

    def for_exp_avg(self) -> Tensor:
        return split_blocks(self.noise.for_exp_avg(), self.tile)

    def for_exp_avg_sq(self) -> Tensor:
        return split_blocks(self.noise.for_exp_avg_sq(), self.tile)


@dataclass(frozen=True, eq=False)
class BlockFormat(Format):
    default_block_size: int
    codecs: Mapping[type[Buffer], Codec]
    known_gains: Mapping[type[Buffer], float] = field(default_factory=dict)

    def largest_decay(self, buffer: Buffer) -> float:
        return self.codecs[type(buffer)].largest_decay

    def obstacle(self, moments: Sequence[Tensor], buffer: Buffer) -> str | None:
        # Under this bound the square of a gradient underflows, so a step can leave such a pair.
        if isinstance(buffer, AdamPair) and ((moments[1] <= 0) & (moments[0].abs() > 1e-19)).any():
            return "a first moment where the second is zero"
        return None

    def known_gain(self, buffer: Buffer) -> float | None:
        return self.known_gains.get(type(buffer))

    def block_size(self, requested: int | None) -> int:
        return requested or self.default_block_size

    def specs(self, buffers: Buffers) -> tuple[TensorSpec, ...]:
        return tuple(spec for buffer in buffers for spec in self.codecs[type(buffer)].specs(buffer, self.name))

    def decode(self, tile: Stored, noise: Noise) -> list[Tensor]:
        moments = []
        for buffer in tile.coding.buffers:
            *specs, scales = self.specs((buffer,))
            codes = [split_blocks(_read_codes(tile.tensors[spec.name], spec), tile) for spec in specs]
            moments += self.codecs[type(buffer)].decode(codes, tile.tensors[scales.name], BlockNoise(noise, tile))
        return [join_blocks(moment, tile) for moment in moments]

    def encode(self, moments: Sequence[Tensor], tile: Stored, noise: Noise) -> None:
        by_name = dict(zip(tile.coding.names, moments, strict=True))
        for buffer in tile.coding.buffers:
            *specs, scales = self.specs((buffer,))
            own = [split_blocks(by_name[name], tile) for name in buffer.names]
            codes, words = self.codecs[type(buffer)].encode(own, BlockNoise(noise, tile))
            for spec, each in zip(specs, codes, strict=True):
                _write_codes(tile.tensors[spec.name], spec, join_blocks(each, tile))
            tile.tensors[scales.name].copy_(words.view(-1))

    def limit_outliers(self, moments: Sequence[Tensor], tile: Stored) -> Sequence[Tensor]:
        by_name, limited = dict(zip(tile.coding.names, moments, strict=True)), []
        for buffer in tile.coding.buffers:
            own, scales = [split_blocks(by_name[name], tile) for name in buffer.names], self.specs((buffer,))[-1]
            limited += self.codecs[type(buffer)].limit_outliers(own, tile.tensors[scales.name])
        return [join_blocks(moment, tile) for moment in limited]

    def damage(self, tile: Stored) -> str | None:
        for buffer in tile.coding.buffers:
            name = self.specs((buffer,))[-1].name
            if not self.codecs[type(buffer)].is_sound(tile.tensors[name]).all():
                return f"'{name}' holds a negative or non-finite scale"
        return None


def code_spec(moment: str, format_name: str, code_bytes: int) -> TensorSpec:
    return TensorSpec(f"{moment}_{format_name}", torch.uint8, code_bytes, (moment,))


def scales_spec(name: str, buffer: Buffer) -> TensorSpec:
    return TensorSpec(name, torch.int32, 2, buffer.names, per_block=True)


def read_scales(scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each block's peak, gap and scale, as columns."""
    peak, packed = scales.view(-1, 2).split(1, dim=1)
    return from_bits(peak), packed & ((1 << GAP_BITS) - 1), from_bits(((packed >> GAP_BITS) & 0xFFF) << GAP_BITS - 1)


def _read_codes(codes: Tensor, spec: TensorSpec) -> Tensor:
    return codes.view(torch.int16).int() & 0xFFFF if spec.width == 2 else codes.int()


def _write_codes(target: Tensor, spec: TensorSpec, codes: Tensor) -> None:
    if spec.width == 2:
        target, codes = target.view(torch.int16), low_bits(codes, torch.int16)
    target.copy_(codes)


def split_blocks(values: Tensor, tile: Stored) -> Tensor:
    """A tile's elements with one block to a row. Zeros fill a short block, and take no part in its scales."""
    columns = tile.layout.columns
    rows, block_size = values.view(-1, columns), min(tile.layout.block_size, columns)
    missing = -columns % block_size
    return (pad(rows, (0, missing)) if missing else rows).view(-1, block_size)


def join_blocks(blocks: Tensor, tile: Stored) -> Tensor:
    return blocks.view(tile.layout.rows, -1)[:, : tile.layout.columns].reshape(-1)
