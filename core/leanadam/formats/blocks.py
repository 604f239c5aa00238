"""What the block formats share. `docs/formats.md` gives their bytes.

A block keeps `exp_avg_sq` relative to its greatest value, and `exp_avg` divided by a rough root of that ratio. So the
first moment's codes hold about what the step needs, `exp_avg / sqrt(exp_avg_sq)`, and a small element is as precise as
the outlier beside it. A format picks a coding for each of the two.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from leanadam.floats import INFINITY, ONE, from_bits, to_bits
from leanadam.formats.base import Format, StateTile
from leanadam.layout import Per, TensorSpec
from leanadam.noise import Noise
from leanadam.rules import Moments

# Between these bounds a decoded value is never zero or subnormal, and no reciprocal overflows.
LEAST_PEAK, GREATEST_PEAK = 2.0**-90, 2.0**120
LEAST_SCALE, GREATEST_RATIO = 2.0**-100, 2.0**100

GAP_BITS = 20
_GAP_MASK = (1 << GAP_BITS) - 1
HEADROOM = 1.001  # keeps rounding from carrying the greatest ratio past the last code
_BOTH = ("exp_avg", "exp_avg_sq")


class SignedCoding(Protocol):
    """Codes for values from `-limit * scale` to `limit * scale`."""

    @property
    def limit(self) -> float: ...

    @property
    def largest_beta1(self) -> float: ...

    def encode(self, values: Tensor, inverse_scale: Tensor, noise: Tensor) -> Tensor: ...

    def decode(self, codes: Tensor, scale: Tensor, noise: Tensor) -> Tensor: ...


class RatioCoding(Protocol):
    """Codes from 1 up for ratios in (0, 1], which come and go as fp32 bit patterns."""

    def gap(self, least: Tensor) -> Tensor:
        """Each block's own 20 bits, given its least ratio."""

    def floor(self, gap: Tensor) -> Tensor:
        """The least ratio that has a code."""

    def encode(self, ratios: Tensor, gap: Tensor, noise: Tensor) -> Tensor: ...

    def decode(self, codes: Tensor, gap: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class BlockFormat(Format):
    default_block_size: int
    first: SignedCoding
    second: RatioCoding
    code_bytes: int = 1

    @property
    def largest_beta1(self) -> float:
        return self.first.largest_beta1

    @property
    def maximum(self) -> RatioCoding:
        """The coding of AMSGrad's `max_exp_avg_sq`."""
        return self.second

    def block_size(self, requested: int | None) -> int:
        return requested or self.default_block_size

    def specs(self, amsgrad: bool) -> tuple[TensorSpec, ...]:
        specs = (*self.code_specs(), TensorSpec("scales", torch.int32, Per.BLOCK, 2, _BOTH))
        if not amsgrad:
            return specs
        name = "max_exp_avg_sq"
        return (*specs, self._codes_of(name), TensorSpec(f"{name}_scales", torch.int32, Per.BLOCK, 2, (name,)))

    def code_specs(self) -> tuple[TensorSpec, ...]:
        return self._codes_of("exp_avg"), self._codes_of("exp_avg_sq")

    def read_codes(self, state: StateTile) -> tuple[Tensor, Tensor]:
        return self._read(state, "exp_avg"), self._read(state, "exp_avg_sq")

    def write_codes(self, state: StateTile, first: Tensor, second: Tensor) -> None:
        self._write(state, "exp_avg", first)
        self._write(state, "exp_avg_sq", second)

    def decode(self, state: StateTile, noise: Noise) -> Moments:
        first, second = (split(codes, state) for codes in self.read_codes(state))
        exp_avg_sq, root, scale = _decode_squares(self.second, second, state.tensors["scales"])
        exp_avg = self.first.decode(first, scale, split(noise.for_exp_avg(), state)) * root
        moments = [exp_avg.masked_fill(second == 0, 0), exp_avg_sq]
        if state.amsgrad:
            codes = split(self._read(state, "max_exp_avg_sq"), state)
            moments.append(_decode_squares(self.maximum, codes, state.tensors["max_exp_avg_sq_scales"])[0])
        return Moments(*(join(moment, state) for moment in moments))

    def encode(self, moments: Moments, state: StateTile, noise: Noise) -> None:
        square_noise = split(noise.for_exp_avg_sq(), state)
        second, root, scales = _encode_squares(self.second, split(moments.exp_avg_sq, state), square_noise)

        ratios = split(moments.exp_avg, state) / root
        ratios = torch.where((second != 0) & (ratios.abs() < GREATEST_RATIO), ratios, 0)
        scale = ratios.abs().amax(1, keepdim=True) * (HEADROOM / self.first.limit)
        # The scale keeps its exponent and four more bits, rounded up, above the gap.
        rounded = ((to_bits(scale) >> GAP_BITS - 1) + 1).masked_fill(scale < LEAST_SCALE, 0)
        inverse = from_bits(rounded << GAP_BITS - 1).reciprocal().masked_fill(rounded == 0, 0)
        first = self.first.encode(ratios, inverse, split(noise.for_exp_avg(), state))
        scales[:, 1:] |= rounded << GAP_BITS

        self.write_codes(state, join(first, state), join(second, state))
        state.tensors["scales"].copy_(scales.view(-1))
        if moments.max_exp_avg_sq is not None:
            codes, _, scales = _encode_squares(self.maximum, split(moments.max_exp_avg_sq, state), square_noise)
            self._write(state, "max_exp_avg_sq", join(codes, state))
            state.tensors["max_exp_avg_sq_scales"].copy_(scales.view(-1))

    def damage(self, state: StateTile) -> str | None:
        for spec in self.specs(state.amsgrad):
            if spec.per is Per.BLOCK:
                peak, _, scale = _read_scales(state.tensors[spec.name])
                if not ((peak >= 0) & (peak <= GREATEST_PEAK) & (scale <= GREATEST_RATIO)).all():
                    return f"'{spec.name}' holds a negative or non-finite scale"
        return None

    def _codes_of(self, moment: str) -> TensorSpec:
        return TensorSpec(f"{moment}_{self.name}", torch.uint8, width=self.code_bytes, moments=(moment,))

    def _read(self, state: StateTile, moment: str) -> Tensor:
        codes: Tensor = state.tensors[self._codes_of(moment).name]
        return codes.view(torch.int16).int() & 0xFFFF if self.code_bytes == 2 else codes.int()

    def _write(self, state: StateTile, moment: str, codes: Tensor) -> None:
        state.tensors[self._codes_of(moment).name].view(torch.int16 if self.code_bytes == 2 else torch.uint8).copy_(
            codes
        )


def split(values: Tensor, state: StateTile) -> Tensor:
    """A tile's elements with one block to a row. Zeros fill a short block, and take no part in its scales."""
    rows = values.view(-1, state.columns)
    missing = -state.columns % state.block_size
    return (pad(rows, (0, missing)) if missing else rows).view(-1, state.block_size)


def join(blocks: Tensor, state: StateTile) -> Tensor:
    return blocks.view(state.size // state.columns, -1)[:, : state.columns].reshape(-1)


def _rough_root(ratios: Tensor) -> Tensor:
    """The square root to within 7%, by halving the bit pattern: the same on every device."""
    return from_bits((ratios >> 1) + (ONE >> 1))


def _read_scales(scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    peak, packed = scales.view(-1, 2).split(1, dim=1)
    return from_bits(peak), packed & _GAP_MASK, from_bits(((packed >> GAP_BITS) & 0xFFF) << GAP_BITS - 1)


def _decode_squares(coding: RatioCoding, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The second moments, the roots of their ratios, and the first moment's scales."""
    peak, gap, scale = _read_scales(scales)
    ratios = coding.decode(codes, gap)
    return (from_bits(ratios) * peak).masked_fill(codes == 0, 0), _rough_root(ratios), scale


def _encode_squares(coding: RatioCoding, squares: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the roots of the ratios, and each block's two words of scales.

    Code 0 is an exact zero. A non-finite value gets it too, so that it stays out of the block's range.
    """
    unused = (to_bits(squares) <= 0) | (to_bits(squares) >= INFINITY)
    peak = squares.masked_fill(unused, 0).amax(1, keepdim=True).clamp(LEAST_PEAK, GREATEST_PEAK)
    ratios = to_bits(squares * peak.reciprocal()).masked_fill(unused, ONE).clamp(max=ONE)
    gap = coding.gap(ratios.amin(1, keepdim=True))
    ratios = torch.maximum(ratios, coding.floor(gap))
    codes = coding.encode(ratios, gap, noise).masked_fill(unused, 0)
    return codes, _rough_root(ratios), torch.cat([to_bits(peak), gap], dim=1)
