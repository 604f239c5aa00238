"""The state formats. A new one is a module here, an entry below, and a header in `csrc/formats`."""

from __future__ import annotations

from leanadam.formats.base import Format, StateTile, moment_names
from leanadam.formats.dense import FP32, FP64
from leanadam.formats.integers import INT8

FORMATS: dict[str, Format] = {each.name: each for each in (FP32, INT8)}
"""The values of `state`."""

FORMATS_BY_ID: dict[int, Format] = {each.id: each for each in (FP64, *FORMATS.values())}

__all__ = ["FORMATS", "FORMATS_BY_ID", "FP32", "FP64", "Format", "StateTile", "moment_names"]
