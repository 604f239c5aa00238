"""Checks on single option values, with errors that name the option and the remedy."""

from __future__ import annotations

import contextlib
import difflib
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from torch import Tensor

_Constructor = TypeVar("_Constructor", bound=Callable[..., None])

_ADAPTER = " The classes of leanadam_bnb.optim have bitsandbytes' signatures."
_DECAY = "It is DeepSpeed's. Use AdamW for True and Adam for False, or Adam's decoupled_weight_decay."
OTHERS_KEYWORDS = {
    "optim_bits": f"It is bitsandbytes'. Use state='int8' for 8, and state='fp32' for 32.{_ADAPTER}",
    "is_paged": f"It is bitsandbytes'. Use placement='auto' for True.{_ADAPTER}",
    "min_8bit_size": f"It is bitsandbytes'. Small tensors keep fp32 state, and state_overrides can add more.{_ADAPTER}",
    "percentile_clipping": f"It is bitsandbytes'. Use max_grad_norm, which clips by the global norm.{_ADAPTER}",
    "block_wise": f"It is bitsandbytes'. Low-bit state is always in blocks, of block_size elements.{_ADAPTER}",
    "args": f"It is bitsandbytes'. Pass options as keywords, such as state='int8'.{_ADAPTER}",
    "adamw_mode": _DECAY,
    "adam_w_mode": _DECAY,
    "fp32_optimizer_states": "It is DeepSpeed's. Use state='fp32' for True, and state='bf16' for False.",
    "set_grad_none": "It is DeepSpeed's. Use zero_grad(set_to_none=...), which is True by default.",
}
"""Other libraries' keywords, with what to write instead."""


def naming_our_keywords(constructor: _Constructor) -> _Constructor:
    """Given another library's keyword, the constructor says what ours is, which Python's own error would not."""

    @functools.wraps(constructor)
    def construct(self: object, /, *args: Any, **keywords: Any) -> None:
        for key in (key for key in keywords if key in OTHERS_KEYWORDS):
            raise TypeError(
                f"{type(self).__name__}() got an unexpected keyword argument '{key}'. {OTHERS_KEYWORDS[key]}"
            )
        constructor(self, *args, **keywords)

    return cast(_Constructor, construct)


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
