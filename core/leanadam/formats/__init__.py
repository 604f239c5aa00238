"""How moments are stored. `docs/formats.md` gives every byte."""

from __future__ import annotations

import functools

from leanadam.formats.base import Format
from leanadam.formats.buffers import Buffer, Buffers
from leanadam.formats.dense import BF16, FP32, FP64
from leanadam.formats.factored import FACTORED
from leanadam.formats.integers import INT4, INT8
from leanadam.formats.lossless import LOSSLESS, LOSSLESS_BF16
from leanadam.formats.small_floats import FP8, FP16

FORMATS: dict[str, Format] = {each.name: each for each in (FP32, BF16, FP16, INT8, FP8, INT4, LOSSLESS, LOSSLESS_BF16)}
"""The values of `state`."""

_ALL = FP64, *FORMATS.values(), *FACTORED.values()

FORMATS_BY_ID: dict[int, Format] = {mark: each for each in _ALL for mark in each.ids.values()}


def formats_for(buffers: Buffers) -> list[Format]:
    """Those that can hold a rule's buffers, whole or factored."""
    return [each for each in _ALL if any(issubclass(kind, type(buffers[0])) for kind in each.ids)]


@functools.cache
def states_for(buffer: Buffer) -> dict[str, Format]:
    """The values of `state` that can hold a rule's first buffer, each with the format that then does."""
    pairs = (*FORMATS.items(), *FACTORED.items())
    return {state: each for state, each in pairs if type(buffer) in each.ids}


__all__ = ["FACTORED", "FORMATS", "FORMATS_BY_ID", "FP32", "FP64", "Format", "formats_for", "states_for"]
