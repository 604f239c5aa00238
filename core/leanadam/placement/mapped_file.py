"""One growing file, handed out as tensors that are mapped over it.

The file has no name, so no two optimizers can share it, and the system removes it even if the process is killed. It
takes one descriptor however often it grows, which is why it doesn't use `mmap.mmap`: that takes one for each mapping.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from leanadam.options.checks import readable_size
from leanadam.placement.host_memory import aligned
from leanadam.tensors.layout import ceil_div

_PIECE = 2**24  # bytes that are written at a time
# `mmap` has no names for these. Without the second, Linux refuses a private view that is larger than its memory.
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000 if sys.platform == "linux" else 0


class MappedFile:
    """A forked child shares its parent's file. So it gets a private view at once, and a copy when it first uses it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._extents = folder, weakref.WeakSet[_Extent]()
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder, prefix="leanadam-")  # noqa: SIM115 (it lasts as long as this)
        self._process, self._size = os.getpid(), 0
        # A count of the writes, in memory that children share, tells a child whether its view is still of one step.
        self._writes, self._writes_at_fork = memoryview(mmap.mmap(-1, 8)).cast("q"), 0
        _FILES.add(self)

    def take(self, sizes: Sequence[int]) -> list[Tensor]:
        """Zeroed uint8 tensors. The space of each is given back when it goes."""
        extent, pieces = _Extent(self, self._grow(sum(map(aligned, sizes)))), []
        self._extents.add(extent)
        address = extent.address
        for size in sizes:
            memory = (ctypes.c_uint8 * size).from_address(address)
            weakref.finalize(memory, extent.give_back, address, size).atexit = False  # it also keeps the extent mapped
            pieces.append(torch.frombuffer(memory, dtype=torch.uint8))
            address += aligned(size)
        return pieces

    def advise(self, tensor: Tensor, advice: int) -> None:
        """Dropping the pages of any other memory would erase it, so a tensor that is not the file's is passed over."""
        address, start = tensor.data_ptr(), tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        if any(0 <= address - extent.address < len(extent.span) for extent in self._extents):
            _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + tensor.nbytes - start), advice)

    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    def announce_write(self) -> None:
        self._writes[0] += 1

    def claim(self) -> None:
        """In a forked child, moves the contents to a file of its own, at the same addresses."""
        if not self.is_inherited():
            return
        copy, extents = MappedFile(self._folder), list(self._extents)
        spans = [copy._grow(len(extent.span)) for extent in extents]
        for extent, span in zip(extents, spans, strict=True):
            copy._file.seek(span.start)
            for start in range(0, len(span), _PIECE):
                copy._file.write(ctypes.string_at(extent.address + start, min(_PIECE, len(span) - start)))
        copy._file.flush()
        if extents and self._writes[0] != self._writes_at_fork:
            raise RuntimeError(
                "The parent of this forked process has changed the state of placement='disk' since the fork. Have it "
                "wait until the child has first used the optimizer, or give it a deepcopy of state_dict()."
            )
        self._file, copy._file = copy._file, self._file  # the parent's goes with `copy`
        self._writes, self._process, self._size = copy._writes, copy._process, copy._size
        for extent, span in zip(extents, spans, strict=True):
            extent.span = span
            self.map(span, mmap.MAP_SHARED, extent.address)

    def map(self, span: range, flags: int, address: int | None = None) -> int:
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, flags | (_MAP_FIXED if address else 0)
        size, offset = ctypes.c_size_t(len(span)), ctypes.c_int64(span.start)
        mapped: int = _libc().mmap(ctypes.c_void_p(address), size, protection, flags, self._file.fileno(), offset)
        if mapped == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return mapped

    def _grow(self, size: int) -> range:
        """Takes all the space now: a mapped page that the disk can't hold later would kill the process in mid-step."""
        span = range(self._size, self._size + ceil_div(size, mmap.PAGESIZE) * mmap.PAGESIZE)
        if len(span) > (free := shutil.disk_usage(self._folder).free):
            raise OSError(f"only {readable_size(free)} is free")
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), span.start, len(span))
        else:
            self._file.seek(span.start)
            self._file.writelines(bytes(min(_PIECE, span.stop - start)) for start in span[::_PIECE])
            self._file.flush()
        self._size = span.stop
        return span

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


class _Extent:
    """One mapping. It lasts until its last tensor goes."""

    def __init__(self, file: MappedFile, span: range) -> None:
        self.file, self.span, self.address = file, span, file.map(span, mmap.MAP_SHARED)
        weakref.finalize(self, _unmap, file, self.address, len(span)).atexit = False

    def give_back(self, address: int, size: int) -> None:
        _give_back(self.file, address, size)


def _give_back(file: MappedFile, address: int, size: int) -> None:
    """Makes a hole of the whole pages in the range, where the system can."""
    start, stop = ceil_div(address, mmap.PAGESIZE) * mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < stop and hasattr(mmap, "MADV_REMOVE") and not file.is_inherited():
        file.announce_write()
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_REMOVE)


def _unmap(file: MappedFile, address: int, size: int) -> None:
    _give_back(file, address, size)
    _libc().munmap(ctypes.c_void_p(address), ctypes.c_size_t(size))


def _before_fork() -> None:
    for file in (file for file in _FILES if not file.is_inherited()):
        file._writes_at_fork = file._writes[0]


def _after_fork_in_child() -> None:
    for file in _FILES:
        for extent in file._extents:
            file.map(extent.span, mmap.MAP_PRIVATE | _MAP_NORESERVE, extent.address)


@functools.cache
def _libc() -> ctypes.CDLL:
    """Unlike the methods of `mmap.mmap`, its calls don't hold the GIL through the reads that they start."""
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    return libc


_FILES: weakref.WeakSet[MappedFile] = weakref.WeakSet()
