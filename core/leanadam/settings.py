"""Optimizers that version 0.1 pickled name this class. Nothing else uses it."""

from __future__ import annotations

from typing import Any

_FIELDS = ("backend", "gradients", "accumulate_in", "max_grad_norm", "process_group")


class StepSettings:
    """It unpickles as the plain dict that today's pickles hold."""

    def __new__(cls, *values: Any) -> Any:
        *own, placement = values
        return dict(zip(_FIELDS, own, strict=True)) | placement
