"""Checks on single option values, with errors that name the option and the remedy."""

from __future__ import annotations

import contextlib
import difflib
import math
import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor


def suggestion(typed: object, valid: Iterable[str]) -> str:
    names = list(valid)
    nearest = difflib.get_close_matches(str(typed).lower(), names, n=1)
    return (f"Did you mean '{nearest[0]}'? " if nearest else "") + f"Choose from: {', '.join(names)}."


def one_of(option: str, value: object, valid: Iterable[str]) -> str:
    """`value` as the table spells it. Case and surrounding spaces don't matter."""
    names = list(valid)
    name = value.strip().lower() if isinstance(value, str) else None
    if name is None or name not in names:
        raise ValueError(f"Invalid {option}: {value!r}. {suggestion(value, names)}")
    return name


def number(option: str, value: Any, least: float = 0.0, below: float = math.inf) -> float:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"Invalid {option}: a tensor must hold one element, not {value.numel()}.")
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or _is_unreadable(value):
        hint = " YAML reads 1e-4 as text: write 1.0e-4, or use a config's parse()." if isinstance(value, str) else ""
        raise ValueError(f"Invalid {option}: {value!r} is not a number.{hint}")
    result = math.inf if isinstance(value, int) and value.bit_length() > 1000 else float(value)
    if not (math.isfinite(result) and least <= result < below):
        bounds = ("" if least == -math.inf else f", at least {least:g}") + (
            "" if below == math.inf else f" and below {below:g}"
        )
        raise ValueError(f"Invalid {option}: {result}. It must be finite{bounds}.")
    return result


def integer(option: str, value: Any, least: int, greatest: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and not _is_unreadable(value) and least <= operator.index(value) <= greatest:
            return operator.index(value)
    raise ValueError(f"Invalid {option}: {value!r}. It must be an integer from {least} to {greatest}.")


def flag(option: str, value: object) -> bool:
    if getattr(value, "ndim", 0) or _is_unreadable(value) or value not in (True, False):
        raise ValueError(f"Invalid {option}: {value!r}. It must be True or False.")
    return bool(value)


def _is_unreadable(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_meta or value.is_complex())


def readable_size(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
