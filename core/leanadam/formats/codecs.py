"""The block formats' codec for each kind of buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from leanadam.formats.blocks import (
    GAP_BITS,
    GREATEST_PEAK,
    GREATEST_RATIO,
    LEAST_PEAK,
    LEAST_SCALE,
    BlockNoise,
    code_spec,
    read_scales,
    scales_spec,
)
from leanadam.formats.buffers import Buffer
from leanadam.formats.outliers import outlier_cap
from leanadam.tensors.floats import INFINITY, ONE, from_bits, to_bits
from leanadam.tensors.specs import TensorSpec

HEADROOM = 1.001  # keeps rounding from carrying the greatest ratio past the last code


class SignedGrid(Protocol):
    """Codes for values from `-limit * scale` to `limit * scale`."""

    @property
    def limit(self) -> float: ...

    @property
    def largest_decay(self) -> float: ...

    def encode(self, values: Tensor, inverse_scale: Tensor, noise: Tensor) -> Tensor: ...

    def decode(self, codes: Tensor, scale: Tensor, noise: Tensor) -> Tensor: ...


class RatioGrid(Protocol):
    """Codes from 1 up for ratios in (0, 1], which come and go as fp32 bit patterns."""

    @property
    def octaves(self) -> int:
        """How far below 1 its codes can reach."""

    def gap(self, least: Tensor) -> Tensor:
        """Each block's own 20 bits, given its least ratio."""

    def floor(self, gap: Tensor) -> Tensor:
        """The least ratio that has a code."""

    def encode(self, ratios: Tensor, gap: Tensor, noise: Tensor) -> Tensor: ...

    def decode(self, codes: Tensor, gap: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class PositiveCodec:
    """Keeps each value as a ratio to its block's greatest, the peak."""

    grid: RatioGrid
    code_bytes: int = 1
    largest_decay: float = 1.0

    def specs(self, buffer: Buffer, format_name: str) -> tuple[TensorSpec, ...]:
        (name,) = buffer.names
        return code_spec(name, format_name, self.code_bytes), scales_spec(f"{name}_scales", buffer)

    def decode(self, codes: Sequence[Tensor], scales: Tensor, noise: BlockNoise) -> list[Tensor]:
        return [_decode_squares(self.grid, codes[0], scales)[0]]

    def encode(self, moments: Sequence[Tensor], noise: BlockNoise) -> tuple[list[Tensor], Tensor]:
        codes, _, scales = _encode_squares(self.grid, moments[0], noise.for_exp_avg_sq())
        return [codes], scales

    def limit_outliers(self, moments: Sequence[Tensor], old_scales: Tensor) -> list[Tensor]:
        return [_limit_squares(self.grid, moments[0], old_scales)]

    def is_sound(self, scales: Tensor) -> Tensor:
        return _is_sound(scales)


@dataclass(frozen=True)
class PairCodec:
    """Keeps `exp_avg_sq` as a ratio to its block's peak, and `exp_avg` divided by a rough root of that ratio.

    So the first moment's codes hold about what the step needs, `exp_avg / sqrt(exp_avg_sq)`, and a small element is as
    precise as the outlier beside it.
    """

    first: SignedGrid
    second: RatioGrid
    code_bytes: int = 1

    @property
    def largest_decay(self) -> float:
        return self.first.largest_decay

    def specs(self, buffer: Buffer, format_name: str) -> tuple[TensorSpec, ...]:
        codes = (code_spec(name, format_name, self.code_bytes) for name in buffer.names)
        return *codes, scales_spec("scales", buffer)

    def decode(self, codes: Sequence[Tensor], scales: Tensor, noise: BlockNoise) -> list[Tensor]:
        first, second = codes
        exp_avg_sq, root, scale = _decode_squares(self.second, second, scales)
        exp_avg = self.first.decode(first, scale, noise.for_exp_avg()) * root
        return [exp_avg.masked_fill(second == 0, 0), exp_avg_sq]

    def encode(self, moments: Sequence[Tensor], noise: BlockNoise) -> tuple[list[Tensor], Tensor]:
        exp_avg, exp_avg_sq = moments
        second, root, scales = _encode_squares(self.second, exp_avg_sq, noise.for_exp_avg_sq())
        ratios = exp_avg / root
        ratios = torch.where((second != 0) & (ratios.abs() < GREATEST_RATIO), ratios, 0)
        scale = ratios.abs().amax(1, keepdim=True) * (HEADROOM / self.first.limit)
        # The scale keeps its exponent and four more bits, rounded up, above the gap.
        rounded = ((to_bits(scale) >> GAP_BITS - 1) + 1).masked_fill(scale < LEAST_SCALE, 0)
        inverse = from_bits(rounded << GAP_BITS - 1).reciprocal().masked_fill(rounded == 0, 0)
        scales[:, 1:] |= rounded << GAP_BITS
        return [self.first.encode(ratios, inverse, noise.for_exp_avg()), second], scales

    def limit_outliers(self, moments: Sequence[Tensor], old_scales: Tensor) -> list[Tensor]:
        """An outlier's first moment shrinks with the root of its second, so its weight's next steps keep their size."""
        exp_avg, exp_avg_sq = moments
        limited = _limit_squares(self.second, exp_avg_sq, old_scales)
        return [exp_avg * from_bits(((to_bits(limited) - to_bits(exp_avg_sq)) >> 1) + ONE), limited]

    def is_sound(self, scales: Tensor) -> Tensor:
        return _is_sound(scales)


def rough_root(ratios: Tensor) -> Tensor:
    """The square root to within 7%, by halving the bit pattern: the same on every device."""
    return from_bits((ratios >> 1) + (ONE >> 1))


def _is_sound(scales: Tensor) -> Tensor:
    peak, _, scale = read_scales(scales)
    return (peak >= 0) & (peak <= GREATEST_PEAK) & (scale <= GREATEST_RATIO)


def _unused(squares: Tensor) -> Tensor:
    return (to_bits(squares) <= 0) | (to_bits(squares) >= INFINITY)


def _limit_squares(grid: RatioGrid, squares: Tensor, old_scales: Tensor) -> Tensor:
    """Leaves alone any block whose values all fit on the grid."""
    unused = _unused(squares)
    used = squares.masked_fill(unused, 0)
    least = to_bits(squares).masked_fill(unused, INFINITY).amin(1, keepdim=True)
    fits = to_bits(used.amax(1, keepdim=True)) - least <= grid.octaves << 23
    cap = outlier_cap(used, read_scales(old_scales)[0]).masked_fill(fits, torch.inf)
    return torch.where(used > cap, cap, squares)


def _decode_squares(grid: RatioGrid, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The second moments, the roots of their ratios, and the first moment's scales."""
    peak, gap, scale = read_scales(scales)
    ratios = grid.decode(codes, gap)
    return (from_bits(ratios) * peak).masked_fill(codes == 0, 0), rough_root(ratios), scale


def _encode_squares(grid: RatioGrid, squares: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the roots of the ratios, and each block's two words of scales.

    Code 0 is an exact zero. A non-finite value gets it too, so that it stays out of the block's range.
    """
    unused = _unused(squares)
    peak = squares.masked_fill(unused, 0).amax(1, keepdim=True).clamp(LEAST_PEAK, GREATEST_PEAK)
    ratios = to_bits(squares * peak.reciprocal()).masked_fill(unused, ONE).clamp(max=ONE)
    gap = grid.gap(ratios.amin(1, keepdim=True))
    ratios = torch.maximum(ratios, grid.floor(gap))
    codes = grid.encode(ratios, gap, noise).masked_fill(unused, 0)
    return codes, rough_root(ratios), torch.cat([to_bits(peak), gap], dim=1)
