"""Puts leanadam's classes in the place of bitsandbytes' and torchao's, and has those that remain say so."""

from __future__ import annotations

import functools
import importlib
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from leanadam_run.stand_in import StandIn, methods_of, say_left_alone

# For each library, its stand-ins, and the base of all its optimizers as (submodule, name).
_LIBRARIES = {
    "bitsandbytes": ("leanadam_run.for_bitsandbytes", ("optimizer", "Optimizer8bit")),
    "torchao": ("leanadam_run.for_torchao", ("adam", "_AdamBase")),
}

_undo = ExitStack()


def patch(package: ModuleType) -> None:
    """`package` is the one that exports the library's optimizers, such as `bitsandbytes.optim`."""
    library = package.__name__.partition(".")[0]
    ours, (submodule, base_name) = _LIBRARIES[library]
    has_changed = False
    for name, stand_in in importlib.import_module(ours).STAND_INS.items():
        stock = vars(package).get(name)
        if isinstance(stock, type) and not issubclass(stock, StandIn):
            has_changed = True
            _set(stand_in, "_stock", stock)
            _set(stand_in, "_stock_methods", methods_of(stock))
            for module in {package, sys.modules[stock.__module__]}:
                _set(module, name, stand_in)
    if has_changed and (base := getattr(getattr(package, submodule, None), base_name, None)):
        _say_when_built(base, library)


def restore() -> None:
    _undo.close()


def _say_when_built(base: Any, library: str) -> None:
    stock = base.__init__

    @functools.wraps(stock)
    def construct(self: Any, *arguments: Any, **keywords: Any) -> None:
        stock(self, *arguments, **keywords)
        say_left_alone(type(self).__name__, library)

    _set(base, "__init__", construct)


def _set(owner: object, name: str, value: object) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
