"""Optimizers that version 0.1 pickled name this class. Nothing else uses it."""

from __future__ import annotations

from typing import Any

_FIELDS = ("placement", "buffer_bytes", "mem_fraction_static", "state_keys", "cpu_threads", "offload_dir")


class Settings:
    """It unpickles as a plain dict."""

    def __new__(cls, *values: Any) -> Any:
        settings = dict(zip(_FIELDS, values, strict=True))
        return settings if settings["placement"] == "swap" else settings | {"state_keys": None}  # it was filled in
