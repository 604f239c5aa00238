"""Mirrors the codings of `leanadam/formats/integers.py` and `small_floats.py`, by their format's id."""

import triton
import triton.language as tl

from leanadam.backends.triton.floats import ONE, decode_small, encode_small, from_bits, reciprocal
from leanadam.formats import FORMATS

INT8, INT4, FP8, FP16 = (tl.constexpr(min(FORMATS[name].ids.values())) for name in ("int8", "int4", "fp8", "fp16"))

_UNIT, _OCTAVE = tl.constexpr(1 << 24), tl.constexpr(1 << 23)
_BASE = tl.constexpr(ONE.value - (30 << 23))


@triton.jit
def signed_scale(greatest: tl.tensor, HEADROOM: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    LIMIT: tl.constexpr = 127.5 if FORMAT == INT8 else 7.5 if FORMAT == INT4 else 15.5 if FORMAT == FP8 else 65504.0
    return greatest * (HEADROOM / LIMIT)


@triton.jit
def encode_signed(values: tl.tensor, inverse_scale: tl.tensor, noise: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Above the code's own bits, the result may have any."""
    if FORMAT == INT8 or FORMAT == INT4:
        codes = ((values * (inverse_scale * _UNIT)).to(tl.int32) + (_UNIT // 2 - 1 - (noise & (_UNIT - 1)))) >> 24
    elif FORMAT == FP8:
        codes = encode_small(values * inverse_scale, noise, 3, 4)
    else:
        codes = encode_small(values * inverse_scale, noise, 5, 10)
    return codes


@triton.jit
def decode_signed(codes: tl.tensor, scale: tl.tensor, noise: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == INT8 or FORMAT == INT4:
        fixed = codes << 24 if FORMAT == INT8 else codes << 28 >> 4
        values = (fixed | (noise & (_UNIT - 1))).to(tl.float32) * (scale * (1 / _UNIT))
    elif FORMAT == FP8:
        values = decode_small(codes, 3, 4) * scale
    else:
        values = decode_small(codes, 5, 10) * scale
    return values


@triton.jit
def ratio_grid(least: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """Each block's gap, and its floor."""
    if FORMAT == INT8:
        span = tl.minimum(tl.maximum(ONE - 258 - least, 254), 254 * _OCTAVE // 8)
        per_octave = (254 * _OCTAVE) // span
        gap = tl.minimum((per_octave + (_OCTAVE - 1)) // per_octave, _OCTAVE // 8 - 1)
        floor = ONE - gap * 254
    elif FORMAT == INT4:
        gap = tl.minimum(tl.maximum((ONE - 4 + 14 * 16 - 1 - least) // (14 * 16), 1), 3 * _OCTAVE // 2 // 16)
        floor = ONE - gap * (14 * 16)
    else:
        gap = tl.zeros_like(least)
        floor = gap + (_BASE + _OCTAVE)
    return gap, floor


@triton.jit
def encode_ratios(
    ratios: tl.tensor, gap: tl.tensor, floor: tl.tensor, noise: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    from_one_to_two = from_bits((noise & (_OCTAVE - 1)) | ONE)
    if FORMAT == INT8:
        position = (ratios - floor).to(tl.float32) * reciprocal(gap.to(tl.float32))
        codes = tl.minimum((position + from_one_to_two).to(tl.int32), 255)
    elif FORMAT == INT4:
        spacing = gap * 16
        index = ((ratios - floor).to(tl.float32) * reciprocal(spacing.to(tl.float32))).to(tl.int32)
        below = floor + index * spacing
        threshold = (from_bits(below + spacing) - from_bits(below)) * (from_one_to_two - 1)
        codes = index + 1 + (from_bits(ratios) - from_bits(below) > threshold).to(tl.int32)
    else:
        DROPPED: tl.constexpr = 20 if FORMAT == FP8 else 13
        codes = (ratios - _BASE + (noise & ((1 << DROPPED) - 1))) >> DROPPED
    return codes


@triton.jit
def decode_ratios(codes: tl.tensor, gap: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == INT8:
        ratios = (ONE - 255 * gap) + codes * gap
    elif FORMAT == INT4:
        ratios = (ONE - 15 * 16 * gap) + codes * (gap * 16)
    else:
        ratios = (codes << (20 if FORMAT == FP8 else 13)) + _BASE
    return ratios
