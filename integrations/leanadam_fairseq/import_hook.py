"""Steps in when hydra or fairseq is imported. `enable` runs this at every start of Python, so it imports little."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGES = ("fairseq", "hydra")


def install() -> None:
    if "fairseq" in sys.modules:
        _extend_fairseq()
    else:
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _PACKAGES or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.origin is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_extend(module: ModuleType) -> None:
            with _hashable_dataclasses():
                execute(module)
            if name == "fairseq":
                _extend_fairseq()

        loader.exec_module = execute_and_extend
        return spec


@contextlib.contextmanager
def _hashable_dataclasses() -> Iterator[None]:
    """Both packages use dataclasses as defaults of fields, which from Python 3.11 on must have a hash."""
    dataclasses: Any = importlib.import_module("dataclasses")
    stock = dataclasses.dataclass

    def dataclass(cls: Any = None, /, **options: Any) -> Any:
        if cls is None:
            return lambda cls: dataclass(cls, **options)
        cls = stock(cls, **options)
        if cls.__hash__ is None and cls.__module__.partition(".")[0] in _PACKAGES:
            cls.__hash__ = object.__hash__
        return cls

    dataclasses.dataclass = dataclass
    try:
        yield
    finally:
        dataclasses.dataclass = stock


def _extend_fairseq() -> None:
    from leanadam_fairseq import compatibility, fully_sharded, optimizers, trainer

    compatibility.apply()
    fully_sharded.extend()
    optimizers.register()
    trainer.extend()
