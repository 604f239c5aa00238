"""How moments are stored. `docs/formats.md` gives every byte."""

from __future__ import annotations

from leanadam.formats.base import Format
from leanadam.formats.buffers import Buffers
from leanadam.formats.dense import BF16, FP32, FP64
from leanadam.formats.integers import INT4, INT8
from leanadam.formats.lossless import LOSSLESS, LOSSLESS_BF16
from leanadam.formats.small_floats import FP8, FP16

FORMATS: dict[str, Format] = {each.name: each for each in (FP32, BF16, FP16, INT8, FP8, INT4, LOSSLESS, LOSSLESS_BF16)}
"""The values of `state`."""

FORMATS_BY_ID: dict[int, Format] = {mark: each for each in (FP64, *FORMATS.values()) for mark in each.ids.values()}


def formats_for(buffers: Buffers) -> list[Format]:
    """Those that can hold a rule's buffers."""
    return [each for each in (FP64, *FORMATS.values()) if type(buffers[0]) in each.ids]


__all__ = ["FORMATS", "FORMATS_BY_ID", "FP32", "FP64", "Format", "formats_for"]
