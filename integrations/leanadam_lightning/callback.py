"""A `Callback` that both of Lightning's packages take for their own."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    _MODULES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    _BASES = tuple(
        importlib.import_module(_MODULES[name]).Callback for name in _MODULES if importlib.util.find_spec(name)
    )
    if not _BASES:
        raise ModuleNotFoundError("leanadam_lightning needs leanadam's 'lightning' extra.", name="lightning")
    Callback = type("Callback", _BASES, {})

__all__ = ["Callback"]
