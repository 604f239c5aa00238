"""The options that concern a whole optimizer, checked alone and together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from leanadam.options.keywords import Settings
from leanadam.options.table import OPTIONS

NO_CLIPPING = "gradients='release' updates weights before the norm is known, and so can't clip: use 'offload'."


def read_settings(given: Mapping[str, Any]) -> Settings:
    """It has every key. What `given` lacks takes its default."""
    options = [option for option in OPTIONS.values() if option.name in Settings.__optional_keys__]
    settings = {option.name: option.checked(given.get(option.name, option.default)) for option in options}
    for option in options:
        is_used = any(settings[key] in values for key, values in option.only_with.items())
        if option.only_with and not is_used and settings[option.name] != option.default:
            key, values = next(iter(option.only_with.items()))
            raise ValueError(f"{option.name} is for {key}={' or '.join(map(repr, values))}, not '{settings[key]}'.")
    if settings["placement"] == "disk" and not settings["offload_dir"]:
        raise ValueError("placement='disk' needs offload_dir: a folder on a fast local disk.")
    if settings["max_grad_norm"] is not None and settings["gradients"] == "release":
        raise ValueError(NO_CLIPPING)
    if settings["monitor"] and settings["capturable"]:
        raise ValueError("monitor=True can't go with capturable=True, since a graph's replay would leave it behind.")
    return cast(Settings, settings)
