"""fp32 bit patterns, and unbiased rounding to narrower floats."""

from __future__ import annotations

import torch
from torch import Tensor

ONE = 0x3F800000
INFINITY = 0x7F800000
MAGNITUDE = 0x7FFFFFFF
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


def tamed_bits(values: Tensor) -> Tensor:
    """Bit patterns with every NaN replaced by one that survives an addition to its lower half."""
    return to_bits(values).masked_fill(values.isnan(), 0x7FC00000)


def round_to_bf16(values: Tensor, noise: Tensor) -> Tensor:
    """Rounds stochastically, given 16 random bits an element."""
    return bf16_from_bits(tamed_bits(values) + noise)


def round_to_grid(values: Tensor, noise: Tensor, mantissa_bits: int, least_normal: float) -> Tensor:
    """Rounds stochastically onto the values of a narrower float, subnormals included. The result is still fp32."""
    dropped = 23 - mantissa_bits
    noise = noise << (dropped - 16) if dropped >= 16 else noise >> (16 - dropped)
    magnitude = values.abs()
    # The lowest normal binade has the subnormals' spacing, so they are rounded up there.
    lift = (magnitude < least_normal) * least_normal
    rounded = from_bits((tamed_bits(magnitude + lift) + noise) & -(1 << dropped)) - lift
    return from_bits(to_bits(rounded) | (to_bits(values) & SIGN))
