"""Mirrors `leanadam/formats/small_floats.py`."""

import triton
import triton.language as tl

from leanadam.backends.triton.floats import ONE, decode_small, encode_small
from leanadam.backends.triton.formats import codecs
from leanadam.backends.triton.parts import Part
from leanadam.formats.buffers import AdamPair, Buffer, Positive

_BASE = tl.constexpr(ONE.value - (30 << 23))


@triton.jit
def _encode_signed(SELF: tl.constexpr, values: tl.tensor, inverse_scale: tl.tensor, noise: tl.tensor) -> tl.tensor:
    return encode_small(values * inverse_scale, noise, SELF.exponent_bits, SELF.mantissa_bits)


@triton.jit
def _decode_signed(SELF: tl.constexpr, codes: tl.tensor, scale: tl.tensor, noise: tl.tensor) -> tl.tensor:
    return decode_small(codes, SELF.exponent_bits, SELF.mantissa_bits) * scale


@triton.jit
def _grid(least: tl.tensor) -> tl.tuple:
    """The same in every block."""
    gap = tl.zeros_like(least)
    return gap, gap + (_BASE + (1 << 23))


@triton.jit
def _encode_ratios(
    SELF: tl.constexpr, ratios: tl.tensor, gap: tl.tensor, floor: tl.tensor, noise: tl.tensor
) -> tl.tensor:
    return (ratios - _BASE + noise) >> SELF.noise_bits


@triton.jit
def _decode_ratios(SELF: tl.constexpr, codes: tl.tensor, gap: tl.tensor) -> tl.tensor:
    return (codes << SELF.noise_bits) + _BASE


def _codecs(
    dtype: tl.dtype, exponent_bits: int, mantissa_bits: int, limit: float, ratio_bits: int
) -> dict[type[Buffer], Part]:
    bits = {"exponent_bits": exponent_bits, "mantissa_bits": mantissa_bits}
    signed = Part(encode=_encode_signed, decode=_decode_signed, limit=limit, noise_bits=23 - mantissa_bits, **bits)
    ratios = Part(grid=_grid, encode=_encode_ratios, decode=_decode_ratios, noise_bits=23 - ratio_bits, octaves=29)
    return {AdamPair: codecs.pair(signed, ratios, codecs.apart(dtype)), Positive: codecs.positive(ratios, dtype)}


FP8 = _codecs(tl.uint8, exponent_bits=3, mantissa_bits=4, limit=15.5, ratio_bits=3)
FP16 = _codecs(tl.uint16, exponent_bits=5, mantissa_bits=10, limit=65504.0, ratio_bits=10)
