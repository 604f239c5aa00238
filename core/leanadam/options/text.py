"""Options as people type them, on a command line or in YAML. Text is parsed, never evaluated."""

from __future__ import annotations

import re
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from leanadam.options.checks import OTHERS_KEYWORDS, one_of, suggestion
from leanadam.options.overrides import read_overrides

_TRUE, _FALSE = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
_SIZE = re.compile(r"(\d+\.?\d*)\s*([kmgt])(i)?b?", re.IGNORECASE)
_NEXT_KEY = re.compile(r"[,;\s]+(?=['\"]?[A-Za-z_-][\w-]*['\"]?\s*=)(?![^{]*})")  # outside braces


def split_options(text: str) -> dict[str, str]:
    """`"lr=1e-4, betas=(0.9, 0.95)"` as a dict of strings. Commas, semicolons, spaces or lines separate options."""
    text = re.sub(r"(?m)(^|\s)#.*$", "", text.lstrip("\ufeff")).strip(" \t\r\n,;")
    pairs = []
    for item in _NEXT_KEY.split(text) if text else ():
        key, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"Can't read the option {item!r}: write key=value, as in 'state=int8, seed=1'.")
        pairs.append((key, value))
    return _by_key(pairs)


def parse_options(options: str | Mapping[str, Any], hints: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """`options` with its keys spelled as in `hints`, and its text turned into their types."""
    parsed = {}
    for key, value in (split_options(options) if isinstance(options, str) else _by_key(options.items())).items():
        if key not in hints:
            raise ValueError(f"{owner} has no option '{key}'. {OTHERS_KEYWORDS.get(key) or suggestion(key, hints)}")
        parsed[key] = _parse_value(key, value, hints[key])
    return parsed


def parse_size(text: str) -> int | None:
    """The bytes in `"24GB"`, `"24 GiB"` or `"24g"`."""
    size = _SIZE.fullmatch(text.strip())
    return size and int(float(size[1]) * (1024 if size[3] else 1000) ** ("kmgt".index(size[2].lower()) + 1))


def _by_key(pairs: typing.Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for typed, value in pairs:
        key = _unquote(str(typed)).lower().lstrip("-").replace("-", "_")
        if key in result:
            raise ValueError(f"The option '{key}' is given twice.")
        result[key] = value
    return result


def _unquote(text: str) -> str:
    return text.strip().strip("'\"\u2018\u2019\u201c\u201d").strip()


def _parse_value(key: str, value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    text = _unquote(value) if isinstance(value, str) else None
    if origin in (typing.Union, types.UnionType):
        is_none = value is None or (text is not None and text.lower() in ("none", "null"))
        return None if is_none else _parse_value(key, value, arguments[0])
    if origin is tuple:
        items = value if text is None else [item for item in re.split(r"[,;\s]+", text.strip("()[] ")) if item]
        return tuple(_parse_value(key, item, arguments[0]) for item in items) if hasattr(items, "__iter__") else value
    if origin is dict:
        return read_overrides(key, value)
    if origin is Literal:
        return one_of(key, value if text is None else text, arguments)
    if text is None:
        return value
    if hint is bool:
        return one_of(key, text, _TRUE + _FALSE) in _TRUE
    if key.endswith("_bytes") and (size := parse_size(text)) is not None:
        return size
    try:
        return hint(text)
    except ValueError:
        raise ValueError(f"Invalid {key}: {text!r} is not {'an integer' if hint is int else 'a number'}.") from None
