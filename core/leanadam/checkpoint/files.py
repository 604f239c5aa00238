"""Reads and writes the files of `torch.save`: its archives, and its format from before torch 1.6.

The two readers behind `torch.load` do the work, with the unpickler of `pickles.py`, which runs nothing. `torch.load`
itself is not called: given any unpickler but its own, it would hand a TorchScript archive to `torch.jit.load`.
"""

from __future__ import annotations

import contextlib
import mmap
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch import serialization

from leanadam.checkpoint import pickles

_ZIP_START = b"PK\x03\x04"
_LEGACY_STARTS = tuple(pickle.dumps(serialization.MAGIC_NUMBER, protocol) for protocol in range(6))
_OTHER_STARTS = {
    b"version https://git-lfs": "It is a Git LFS pointer, not written by torch.save: run `git lfs pull`.",
    b"\x1f\x8b": "It is compressed with gzip: unpack it first.",
    b"\x28\xb5\x2f\xfd": "It is compressed with zstd: unpack it first.",
    b"\xfd7zXZ": "It is compressed with xz: unpack it first.",
    bytes(16): "It starts with zeros, as a file does whose writing was cut short.",
    b"": "It was not written by torch.save, or its start is damaged.",
}


def read_file(path: Path, progress: Callable[[int], object] = lambda size: None) -> Any:
    """What was saved, on the CPU. An archive's checksums are verified first, and its tensors then map the file.

    `progress` is told each number of bytes that has been verified.
    """
    with path.open("rb") as file:
        start = file.read(64)
        if not start:
            raise ValueError("It is empty.")
        if start.startswith(_ZIP_START):
            return _read_archive(file, path.stat().st_size, progress)
        if start.startswith(_LEGACY_STARTS):
            # Given a real file, torch would first try to unpack it as a tar archive.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data, _reading("It is cut short or damaged"):
                return serialization._legacy_load(data, "cpu", pickles, encoding="utf-8")
    raise ValueError(next(cause for signature, cause in _OTHER_STARTS.items() if start.startswith(signature)))


def has_checksums(path: Path) -> bool:
    """The old format has none, and they are all zero after `torch.serialization.set_crc32_options(False)`."""
    with path.open("rb") as file:
        return file.read(4) == _ZIP_START and any(record.CRC for record in zipfile.ZipFile(file).infolist())


def write_file(contents: Any, path: Path) -> None:
    """As an archive with torch's default pickle protocol, which `weights_only=True` needs."""
    try:
        with path.open("xb") as file:
            torch.save(contents, file, pickle_module=pickles)
    except RuntimeError as error:  # torch wraps whatever stopped a write, such as a full disk or Ctrl-C
        raise error.__context__ or ValueError(f"Can't write the checkpoint: {error}") from None


def _read_archive(file: IO[bytes], size: int, progress: Callable[[int], object]) -> Any:
    with _reading("It is cut short or damaged: its table of contents can't be read"):
        archive = zipfile.ZipFile(file)
    records = archive.infolist()
    names = {record.filename.partition("/")[2] for record in records}  # all lie in one folder
    if "constants.pkl" in names:
        raise ValueError("It is a TorchScript model, which holds no optimizer.")
    if any(record.compress_type != zipfile.ZIP_STORED for record in records):
        raise ValueError("It is damaged, or a compressed archive, which torch.save does not write: unpack that first.")
    if sum(record.compress_size for record in records) > size:
        raise ValueError("It is damaged: it claims to hold more than its own size.")
    is_verified = has_checksums(Path(file.name))
    for record in records if is_verified else ():
        with _reading("It is damaged: use another copy, or an earlier checkpoint"), archive.open(record) as data:
            while chunk := data.read(2**20):  # zipfile compares the checksum at the record's end
                progress(len(chunk))

    if "data.pkl" not in names:
        raise ValueError("It is a zip archive that was not written by torch.save: unpack the checkpoint first.")
    file.seek(0)
    with _reading("Its checksums are right, but it can't be read" if is_verified else "It is damaged"):
        whole = torch.UntypedStorage.from_file(file.name, False, size)
        reader = torch._C.PyTorchFileReader(file)
        return serialization._load(reader, "cpu", pickles, overall_storage=whole, encoding="utf-8")


@contextlib.contextmanager
def _reading(if_it_fails: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's, about classes whose source it can't find
            yield
    except pickles.UnsupportedError:
        raise
    except Exception as error:  # damaged bytes can make a parser raise anything
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(f"{if_it_fails} ({reason:.200}).") from error
