"""Mirrors `leanadam/tensors/floats.py`."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from leanadam.tensors import floats

ONE = tl.constexpr(floats.ONE)
INFINITY = tl.constexpr(floats.INFINITY)
MAGNITUDE = tl.constexpr(~floats.SIGN)


@triton.jit
def to_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def reciprocal(values: tl.tensor) -> tl.tensor:
    """Of normal values whose reciprocals are normal too. The fast one, refined by a step of Newton's."""
    ones = tl.full(values.shape, 1, tl.float32)
    estimate = divide(ones, values)
    return tl.fma(estimate, tl.fma(-values, estimate, ones), estimate)


@triton.jit
def divide(numerators: tl.tensor, denominators: tl.tensor) -> tl.tensor:
    """To two units in the last place, for a fifth of the instructions. No denominator may be subnormal."""
    return libdevice.fast_dividef(numerators, denominators)


@triton.jit
def quotient(numerators: tl.tensor, denominators: tl.tensor) -> tl.tensor:
    """`numerators // denominators`, in a third of the instructions.

    It must lie below 2**22, or at most at 2**23 if both are exact as floats. The estimate is then off by under a half.
    """
    inverse = reciprocal(denominators.to(tl.float32))
    nearest = to_bits(tl.fma(numerators.to(tl.float32), inverse, 2.0**23)) - (ONE + (23 << 23))
    return nearest + ((numerators - nearest * denominators) >> 31)


@triton.jit
def power(bases: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """Of fp64 values, to whole exponents. Each product keeps its rounding error, so the result is the host's."""
    zeros = tl.zeros_like(bases)
    high, low, base_high, base_low = zeros + 1, zeros, bases, zeros
    while tl.max(exponents) > 0:
        is_odd = (exponents & 1) != 0
        high, low = _product(high, low, tl.where(is_odd, base_high, 1.0), tl.where(is_odd, base_low, 0.0))
        base_high, base_low = _product(base_high, base_low, base_high, base_low)
        exponents >>= 1
    return high


@triton.jit
def _product(high: tl.tensor, low: tl.tensor, other_high: tl.tensor, other_low: tl.tensor) -> tl.tuple:
    """Of two numbers that are each the sum of two floats (Dekker, 1971)."""
    rounded = high * other_high
    error = tl.fma(high, other_high, -rounded) + (high * other_low + low * other_high)
    return rounded + error, error - (rounded + error - rounded)


@triton.jit
def tamed_bits(values: tl.tensor) -> tl.tensor:
    return tl.where(values != values, 0x7FC00000, values.to(tl.int32, bitcast=True))


@triton.jit
def round_to_bf16(values: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """The 16 bits, given 16 of noise."""
    return (tamed_bits(values) + noise) >> 16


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
    """`noise` has as many bits as the rounding drops."""
    magnitude = tl.abs(values)
    folded = tl.maximum(magnitude, (magnitude + 4 / (1 << (1 << (EXPONENT - 1)))) * 0.5)
    return tamed_bits(folded) + noise


@triton.jit
def _unfold(bits: tl.tensor, sign: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    folded = from_bits(bits)
    magnitude = tl.minimum(folded, folded + folded - 4 / (1 << (1 << (EXPONENT - 1))))
    return from_bits(to_bits(magnitude) | (sign >> 31 << 31))
