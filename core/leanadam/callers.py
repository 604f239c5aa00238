"""Who is calling. Some of torch's engines need an optimizer to behave differently, and offer it no way to tell."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType


def frames_of(*packages: str) -> Iterator[FrameType]:
    """The calls under way in these modules or packages, the innermost first."""
    prefixes = tuple(f"{package}." for package in packages)
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
            yield frame
        frame = frame.f_back


def called_by(*packages: str) -> bool:
    return any(frames_of(*packages))
