"""Lightning comes as two packages, with classes of their own. These are the ones that are installed."""

from __future__ import annotations

import importlib
import importlib.util

_MODULES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}

INSTALLED = [importlib.import_module(module) for name, module in _MODULES.items() if importlib.util.find_spec(name)]
if not INSTALLED:
    raise ModuleNotFoundError("leanadam_lightning needs leanadam's 'lightning' extra.", name="lightning")
