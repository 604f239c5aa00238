"""Mirrors `leanadam/floats.py`."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from leanadam.backends.triton.launch import INTERPRETED
from leanadam.tensors import floats

ONE = tl.constexpr(floats.ONE)
INFINITY = tl.constexpr(floats.INFINITY)
MAGNITUDE = tl.constexpr(~floats.SIGN)
_EXACT = tl.constexpr(INTERPRETED)  # which has no device library


@triton.jit
def to_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def reciprocal(values: tl.tensor) -> tl.tensor:
    """Correctly rounded, for what a block has one of."""
    return tl.div_rn(tl.full(values.shape, 1, tl.float32), values)


@triton.jit
def divide(numerators: tl.tensor, denominators: tl.tensor) -> tl.tensor:
    """On a GPU, to two units in the last place, for a fifth of the instructions. No denominator may be subnormal."""
    return numerators / denominators if _EXACT else libdevice.fast_dividef(numerators, denominators)


@triton.jit
def tamed_bits(values: tl.tensor) -> tl.tensor:
    return tl.where(values != values, 0x7FC00000, values.to(tl.int32, bitcast=True))


@triton.jit
def round_to_bf16(values: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """The 16 bits."""
    return (tamed_bits(values) + (noise & 0xFFFF)) >> 16


@triton.jit
def round_small(values: tl.tensor, noise: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    return _unfold(_fold(values, noise, EXPONENT, MANTISSA) & -(1 << (23 - MANTISSA)), to_bits(values), EXPONENT)


@triton.jit
def encode_small(values: tl.tensor, noise: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    rebiased = _fold(values, noise, EXPONENT, MANTISSA) - ((128 - (1 << (EXPONENT - 1))) << 23)
    return (rebiased >> (23 - MANTISSA)) | (
        (to_bits(values) >> (31 - EXPONENT - MANTISSA)) & (1 << (EXPONENT + MANTISSA))
    )


@triton.jit
def decode_small(codes: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    fields = (codes & ((1 << (EXPONENT + MANTISSA)) - 1)) << (23 - MANTISSA)
    return _unfold(fields + ((128 - (1 << (EXPONENT - 1))) << 23), codes << (31 - EXPONENT - MANTISSA), EXPONENT)


@triton.jit
def _fold(values: tl.tensor, noise: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    magnitude = tl.abs(values)
    folded = tl.maximum(magnitude, (magnitude + 4 / (1 << (1 << (EXPONENT - 1)))) * 0.5)
    return tamed_bits(folded) + (noise & ((1 << (23 - MANTISSA)) - 1))


@triton.jit
def _unfold(bits: tl.tensor, sign: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    folded = from_bits(bits)
    magnitude = tl.minimum(folded, folded + folded - 4 / (1 << (1 << (EXPONENT - 1))))
    return from_bits(to_bits(magnitude) | (sign >> 31 << 31))
