"""How a kernel is composed: it takes a rule, codecs and a weight mode as compile-time arguments, and calls them."""

from __future__ import annotations

import hashlib
from typing import Any

import triton.language as tl


class Part:
    """Device functions, constants and other parts, by name. Device code reads them as attributes.

    A named tuple would do from Triton 3.9 on. Earlier versions can't pass one from function to function.
    """

    def __init__(self, **members: Any) -> None:
        vars(self).update({name: tl.constexpr(member) for name, member in members.items()})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this part has no '{name}', only {', '.join(vars(self))}")

    def __repr__(self) -> str:
        """Triton's cache on disk knows an argument by this, so it must change whenever a function's source does."""
        members = [(name, getattr(member.value, "cache_key", member.value)) for name, member in vars(self).items()]
        return "part_" + hashlib.sha256(repr(members).encode()).hexdigest()[:16]
