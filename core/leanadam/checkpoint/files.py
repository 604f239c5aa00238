"""Reads and writes whole checkpoint files, without importing or calling anything that they name.

Trainers save more than tensors: argument namespaces, arrays, the user's own classes. `weights_only=True` refuses those,
so each name is given an inert stand-in, which keeps what the file says of an object and writes the same back.
"""

from __future__ import annotations

import copyreg
import os
import pickle
import re
import secrets
import types
import warnings
import zipfile
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

_NO_STATE = object()


class _StandIn:
    qualified_name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = _NO_STATE
    was_called = False

    def __new__(cls, *arguments: Any) -> _StandIn:
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __init__(self, *arguments: Any) -> None:
        self.was_called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __reduce__(self) -> tuple[Any, ...]:
        kind, new = type(self), copyreg.__newobj__  # type: ignore[attr-defined]
        making = (kind, self.arguments) if self.was_called else (new, (kind, *self.arguments))
        return making if self.state is _NO_STATE else (*making, self.state)

    def __repr__(self) -> str:
        return f"<{self.qualified_name}>"


class _TensorStandIn(Tensor):
    """For torchao's state, which is read from its attributes."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **keywords: Any) -> Any:
        raise ValueError(f"a {cls.__name__} is where a plain tensor belongs: the checkpoint is damaged")


class _Pickler(pickle._Pickler):
    def save_global(self, obj: Any, name: str | None = None) -> None:
        writer: Any = super()
        if not (isinstance(obj, type) and issubclass(obj, _StandIn)):
            writer.save_global(obj, name)
            return
        module, _, own_name = obj.qualified_name.rpartition(".")
        self.write(pickle.GLOBAL + f"{module}\n{own_name}\n".encode())  # type: ignore[attr-defined]
        writer.memoize(obj)


def read_file(path: Path) -> Any:
    """Its tensors map the file, unless it is in the format from before torch 1.6."""
    with path.open("rb") as file:
        start = file.read(4)
    is_zip = start == b"PK\x03\x04"
    if not is_zip and not start.startswith(b"\x80\x02\x8a"):
        raise ValueError("It is empty." if not start else "It was not written by torch.save.")
    if is_zip:
        _check_archive(path)
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else ["argparse.Namespace"]
        if "torch.distributed.tensor.DTensor" in names:
            raise pickle.UnpicklingError("it holds one rank's DTensors. Save through torch.distributed.checkpoint")
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", mmap=is_zip, weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        reason = re.split(r"WeightsUnpickler error:|trusted source\.", str(error))[-1].strip().partition("\n")[0]
        raise ValueError(
            f"It is damaged, or can't be read safely ({reason or type(error).__name__}). If you trust it, load it "
            "yourself, and save the optimizer's state dict alone, with torch.save's defaults."
        ) from error


def write_file(contents: Any, path: Path) -> None:
    """`path` is never seen half written."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            torch.save(contents, file, pickle_module=types.SimpleNamespace(Pickler=_Pickler, __name__="pickle"))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except RuntimeError as error:  # torch's way of saying that a write failed
        raise OSError(f"Can't write {path}: {error.__context__ or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def _check_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            records = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise ValueError("It is cut short or damaged: its table of contents is missing.") from error
    if any(record.compress_type != zipfile.ZIP_STORED for record in records):
        raise ValueError("It is a compressed archive, which torch.save does not write: unpack the checkpoint first.")
    if sum(record.file_size for record in records) > path.stat().st_size:
        raise ValueError("It is damaged: it claims to hold more than its own size.")


def _stand_in(name: str) -> type:
    base = _TensorStandIn if name.startswith("torchao.") and ".OptimState" in name else _StandIn
    return type(name.rpartition(".")[2], (base,), {"qualified_name": name})
