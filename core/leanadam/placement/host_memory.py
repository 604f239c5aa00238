"""Host memory for offloaded state: checking that it is there, and pinning it without waste."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leanadam.options.checks import one_of, readable_size
from leanadam.placement.device import Device
from leanadam.tensors.layout import ceil_div

ALIGNMENT = 256
_MOST_WASTE = 0.05
_REGION_BYTES = 2**30  # drivers refuse one registration of 512 GiB, and at times one of 32 GiB
_CHECK = "LEANADAM_HOST_MEMORY_CHECK"

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")


def aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def total_bytes() -> int:
    """The machine's memory, or the container's limit if that is less."""
    if sys.platform == "win32":
        return _windows_memory()[0]
    limits = (_read(_CGROUP / name) for name in ("memory.max", "memory/memory.limit_in_bytes"))
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *(int(each) for each in limits if each.isdigit())])


def available_bytes() -> int | None:
    """What the system and the container's limit both still allow. `None` on macOS, which compresses memory."""
    if sys.platform == "win32":
        return _windows_memory()[1]
    figures = [1024 * int(size) for size in re.findall(r"MemAvailable:\s*(\d+)", _read(_MEMINFO))]
    for folder, limit_file, used_file, cache_key in (
        (_CGROUP, "memory.max", "memory.current", ""),
        (_CGROUP / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ):
        limit, used = _read(folder / limit_file), _read(folder / used_file)
        if limit.isdigit() and used.isdigit():
            cache = re.findall(rf"^{cache_key}(?:in)?active_file (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
            figures.append(int(limit) - int(used) + sum(map(int, cache)))
    return min(figures, default=None)


def require_host_memory(size: int) -> None:
    is_checked = one_of(_CHECK, os.environ.get(_CHECK, "").strip() or "on", ("on", "off")) == "on"
    available = available_bytes() if size and is_checked else None
    if available is not None and size > available:
        raise MemoryError(
            f"The optimizer needs {readable_size(size)} of host memory, and {readable_size(available)} is available. "
            "Use a smaller `state`, such as 'int8', or placement='disk'. "
            f"If this machine's memory grows on demand, as some virtual machines' does, set {_CHECK}=off."
        )


def carve(memory: Any, sizes: Sequence[int]) -> list[Tensor]:
    """Consecutive uint8 tensors over a buffer, each of which keeps it alive."""
    pieces, offset = [], 0
    for size in sizes:
        pieces.append(torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset))
        offset += aligned(size)
    return pieces


def pinned(sizes: Sequence[int], device: Device) -> list[Tensor]:
    """Zeroed uint8 tensors, none of them empty. What can't be pinned is ordinary memory, with a warning."""
    pieces: dict[int, Tensor] = {}
    if sizes and device.has_streams:
        try:
            (_register if hasattr(device.module, "cudart") else _pack_into_powers_of_two)(sizes, device, pieces)
        except RuntimeError as error:
            _warn_once(str(error).splitlines()[0])
    return [
        pieces[i] if i in pieces else torch.zeros(size, dtype=torch.uint8, device="cpu") for i, size in enumerate(sizes)
    ]


class _Registered(mmap.mmap):
    """Memory that is unregistered just before it is unmapped."""

    runtime: Any = None
    address = 0

    def __del__(self) -> None:
        if self.runtime is not None:
            self.runtime.cudaHostUnregister(self.address)


def _register(sizes: Sequence[int], device: Device, pieces: dict[int, Tensor]) -> None:
    """CUDA and ROCm can pin memory in place. A region that is refused leaves the others pinned."""
    refusal = None
    for indices in _regions(sizes):
        memory = _Registered(-1, sum(aligned(sizes[index]) for index in indices))
        pieces.update(zip(indices, carve(memory, [sizes[index] for index in indices]), strict=True))
        try:
            _register_region(memory, pieces[indices[0]].data_ptr(), device)
        except RuntimeError as error:
            refusal = str(error)
    if refusal is not None:
        raise RuntimeError(refusal)


def _regions(sizes: Sequence[int]) -> list[list[int]]:
    """Runs of indices. A tensor is never split, however large, since a copy that spans two registrations fails."""
    regions: list[list[int]] = []
    room = 0
    for index, size in enumerate(map(aligned, sizes)):
        if size > room:
            regions.append([])
            room = _REGION_BYTES
        regions[-1].append(index)
        room -= size
    return regions


def _register_region(memory: _Registered, address: int, device: Device) -> None:
    runtime = device.module.cudart()
    portable = 1  # pinned for every device
    with device.module.device(device.device):  # or each rank would open a context on the first GPU
        status = int(runtime.cudaHostRegister(address, len(memory), portable))
        if status != 0:
            try:  # the runtime keeps the error for the next kernel launch, which had better be ours
                torch.zeros(1, device=device.device).add_(1)
            finally:
                raise RuntimeError(f"cudaHostRegister returned {status}")
    memory.runtime, memory.address = runtime, address


def _pack_into_powers_of_two(sizes: Sequence[int], device: Device, pieces: dict[int, Tensor]) -> None:
    """torch's pinned allocator rounds up to a power of two, so it is asked for those, and they are filled."""
    waiting = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    spare = max(_MOST_WASTE * sum(sizes), 2**16)
    while waiting:
        capacity = 1 << (int(sum(sizes[index] for index in waiting) + spare).bit_length() - 1)
        while True:
            chosen = _first_fit(waiting, sizes, capacity)
            waste = capacity - sum(sizes[index] for index in chosen)
            if not chosen:
                raise RuntimeError(f"it would waste over {_MOST_WASTE:.0%}, with so few and such large tensors")
            if waste <= spare and 2 * sum(aligned(sizes[index]) for index in chosen) > capacity:
                break
            capacity //= 2
        storage = torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=True).zero_().untyped_storage()
        offset = 0
        for index in chosen:
            pieces[index] = torch.empty(0, dtype=torch.uint8, device="cpu").set_(
                storage[offset : offset + sizes[index]]
            )
            offset += aligned(sizes[index])
        spare -= waste
        waiting = [index for index in waiting if index not in pieces]


def _first_fit(indices: Sequence[int], sizes: Sequence[int], room: int) -> list[int]:
    chosen = []
    for index in indices:
        if aligned(sizes[index]) <= room:
            chosen.append(index)
            room -= aligned(sizes[index])
    return chosen


def _windows_memory() -> tuple[int, int]:
    """Physical memory: all of it, and what is available."""
    status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
    ctypes.CDLL("kernel32").GlobalMemoryStatusEx(status)
    return status[1], status[2]


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError:
        return ""


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"leanadam could not pin all its host memory ({reason}). Results are the same, but copies are slower.",
        RuntimeWarning,
        stacklevel=2,
    )
