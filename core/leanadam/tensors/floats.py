"""fp32 bit patterns, and unbiased rounding to narrower floats."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

ONE = 0x3F800000
INFINITY = 0x7F800000
SIGN = -0x80000000


def to_bits(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def from_bits(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def bf16_to_bits(values: Tensor) -> Tensor:
    """The fp32 patterns of bf16 values. Unlike a cast, this keeps a NaN's payload on every device."""
    return values.view(torch.int16).int() << 16


def bf16_from_bits(bits: Tensor) -> Tensor:
    """The upper halves of fp32 patterns, as bf16."""
    return (bits >> 16).short().view(torch.bfloat16)


def low_bits(values: Tensor, dtype: torch.dtype) -> Tensor:
    """What a cast of int32 to a narrower integer would keep, still as int32. On Ascend such a cast need not wrap."""
    mask, least = (1 << 8 * dtype.itemsize) - 1, torch.iinfo(dtype).min
    return ((values & mask) ^ -least) + least if least else values & mask


def exact_sqrt(values: Tensor) -> Tensor:
    # On the CPU torch's fp32 root is MKL's, which is not correctly rounded.
    return values.double().sqrt().to(values.dtype) if values.is_cpu else values.sqrt()


def tamed_bits(values: Tensor) -> Tensor:
    """Bit patterns with every NaN replaced by one that survives an addition to its lower half."""
    return to_bits(values).masked_fill(values.isnan(), 0x7FC00000)


def round_to_bf16(values: Tensor, noise: Tensor) -> Tensor:
    """Rounds stochastically, by the low 16 bits of `noise`."""
    return bf16_from_bits(tamed_bits(values) + (noise & 0xFFFF))


@dataclass(frozen=True)
class SmallFloat:
    """A narrow IEEE-style float, subnormals included, rounded to stochastically by the low bits of `noise`.

    Subnormals are as evenly spaced as the lowest normal values. Averaging a magnitude with the least normal value moves
    them into the binade below it, where they have the bit patterns of their codes.
    """

    exponent_bits: int
    mantissa_bits: int

    @property
    def _least_normal(self) -> float:
        return math.ldexp(1, 2 - 2 ** (self.exponent_bits - 1))

    @property
    def _dropped(self) -> int:
        return 23 - self.mantissa_bits

    @property
    def _rebias(self) -> int:
        return (128 - (1 << (self.exponent_bits - 1))) << 23

    @property
    def _sign_bit(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    def round(self, values: Tensor, noise: Tensor) -> Tensor:
        """The result is still fp32, so that a cast can deal with overflow."""
        return self._unfold(self._fold(values, noise) & -(1 << self._dropped), to_bits(values))

    def encode(self, values: Tensor, noise: Tensor) -> Tensor:
        """The codes of values within range."""
        sign = (to_bits(values) >> (31 - self._sign_bit)) & (1 << self._sign_bit)
        return ((self._fold(values, noise) - self._rebias) >> self._dropped) | sign

    def decode(self, codes: Tensor) -> Tensor:
        fields = (codes & (2**self._sign_bit - 1)) << self._dropped
        return self._unfold(fields + self._rebias, codes << (31 - self._sign_bit))

    def _fold(self, values: Tensor, noise: Tensor) -> Tensor:
        magnitude = values.abs()
        folded = torch.maximum(magnitude, (magnitude + self._least_normal) * 0.5)
        return tamed_bits(folded) + (noise & ((1 << self._dropped) - 1))

    def _unfold(self, bits: Tensor, sign: Tensor) -> Tensor:
        folded = from_bits(bits)
        return from_bits(to_bits(torch.minimum(folded, folded + folded - self._least_normal)) | (sign & SIGN))


HALF = SmallFloat(5, 10)
