"""Steps in when hydra or fairseq is imported. `enable` runs this at every start of Python, so it imports little."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from leanadam_run.import_hook import ImportHook

_PACKAGES = ("fairseq", "hydra")


def install() -> None:
    ImportHook({"fairseq": _extend_fairseq, "hydra": lambda _: None}, during=_hashable_dataclasses).install()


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


def _extend_fairseq(_: ModuleType) -> None:
    from leanadam_fairseq import compatibility, fully_sharded, optimizers, trainer

    compatibility.apply()
    fully_sharded.extend()
    optimizers.register()
    trainer.extend()
