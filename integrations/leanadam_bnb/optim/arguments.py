"""The arguments that bitsandbytes has and torch lacks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

_Constructor = TypeVar("_Constructor", bound=Callable[..., None])

_REFUSED = {
    "percentile_clipping": (100, "clip by the global norm instead, with max_grad_norm"),
    "block_wise": (True, "8-bit state always has a scale for each block, which is more precise. Drop it"),
    "max_unorm": (0.0, "drop it, or use bitsandbytes' own class"),
    "skip_zeros": (False, "drop it, or use bitsandbytes' own class"),
    "amsgrad": (False, "bitsandbytes has never run AMSGrad. Drop it, or use leanadam.AdamW(amsgrad=True), which does"),
}
"""Each with the one value that is accepted, and the remedy for any other."""

ARGS = {"optim_bits": 32, "min_8bit_size": 4096} | {key: _REFUSED[key][0] for key in _REFUSED if key != "amsgrad"}
"""What an `args` object holds, with the defaults."""


def check(options: Mapping[str, Any]) -> None:
    """For a constructor's arguments, a parameter group or an override. Other keys are passed over."""
    for key, (default, remedy) in _REFUSED.items():
        if options.get(key, default) != default and (default or options[key] is not None):
            raise ValueError(f"{key}={options[key]!r} is not supported: {remedy}.")
    if (bits := options.get("optim_bits", 32)) not in (8, 32):
        raise ValueError(
            f"Invalid optim_bits: {bits!r}. It must be 8 or 32. For other formats pass state, such as 'int4'."
        )
    if not hasattr(size := options.get("min_8bit_size", 0), "__float__"):
        raise ValueError(f"Invalid min_8bit_size: {size!r}. It must be a number of elements.")


def in_either_order(constructor: _Constructor) -> _Constructor:
    """Also takes the positions of bitsandbytes 0.49, which had two more arguments after `min_8bit_size`."""
    signature = inspect.signature(constructor).parameters
    shared = list(signature).index("min_8bit_size") + 1
    older = ["percentile_clipping", "block_wise", *({"is_paged"} & signature.keys())]

    @functools.wraps(constructor)
    def construct(*args: Any, **keywords: Any) -> None:
        rest = args[shared:]
        is_current = len(rest) == 1 and "is_paged" in signature and isinstance(rest[0], bool)
        if is_current or len(rest) > len(older):
            constructor(*args, **keywords)
        else:
            constructor(*args[:shared], **dict(zip(older, rest, strict=False)), **keywords)

    return cast(_Constructor, construct)
