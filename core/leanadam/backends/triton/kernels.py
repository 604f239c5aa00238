"""Runs a kernel on many tensors at once.

A kernel takes a table with a row for each tensor, some other pointers, and compile-time constants. So no size or
hyperparameter can make Triton compile again. A table is int64: the number of its rows, the stride that a search of
them starts with, and the rows, each of which begins with the number of its first program.
"""

from __future__ import annotations

import contextlib
import functools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

WIDEST_ACCESS = 16
"""The bytes that a thread can move with one instruction, from an address that is a multiple of them."""

_FAN_OUT = tl.constexpr(32)


class Gpu(NamedTuple):
    maker: str
    """Triton's name for its backend, such as "cuda", "hip" or "xpu"."""
    warp_size: int
    multiprocessors: int


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    with _current(device):
        driver = triton.runtime.driver.active
        target, properties = (
            driver.get_current_target(),
            driver.utils.get_device_properties(driver.get_current_device()),
        )
    return Gpu(target.backend, target.warp_size, properties["multiprocessor_count"])


def _current(device: torch.device) -> Any:
    return contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Any
    constants: Mapping[str, Any]
    warps: int
    registers: int | None = None
    """That a thread may take, on NVIDIA's GPUs."""

    def options(self, maker: str) -> dict[str, Any]:
        # A fused multiply-add would round differently wherever the compiler chose one, and tiling must change no bit.
        # Integers wrap on purpose, which TRITON_DEBUG would take for a fault.
        shared = {"num_warps": self.warps, "enable_fp_fusion": False, "sanitize_overflow": False}
        return shared | {"maxnreg": self.registers} if maker == "cuda" else shared

    def run(self, programs: int, *tensors: Tensor) -> None:
        """On the current stream of the tensors' device, with no wait for it."""
        with _current(device := tensors[0].device):
            self.function[(programs,)](*tensors, **self.constants, **self.options(gpu_of(device).maker))


class Table(NamedTuple):
    programs: int
    words: Tensor

    @classmethod
    def of(cls, rows: Sequence[tuple[int, Iterable[int]]], device: torch.device) -> Table:
        """From each row's number of programs and its fields."""
        stride = _FAN_OUT.value ** (max((len(rows) - 1).bit_length() - 1, 0) // 5)
        words, first_program = [len(rows), stride], 0
        for programs, fields in rows:
            words += first_program, *fields
            first_program += programs
        return cls(first_program, upload(integers(words), device))


def integers(values: Iterable[int]) -> Tensor:
    """Several times as fast as `torch.tensor`."""
    return torch.frombuffer(array("q", values), dtype=torch.int64)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """With no wait. torch's allocators hand out neither copy again before the stream has finished with it."""
    if tensor.device == device:
        return tensor
    pinned = tensor.pin_memory()
    sent = pinned.to(device, non_blocking=True)
    vars(sent)["source"] = pinned  # a CUDA graph would copy from it at every replay
    return sent


@triton.jit
def find_row(table: tl.tensor, FIELDS: tl.constexpr) -> tl.tuple:
    """The fields of this program's row, and the program's number among those of the row."""
    program, rows, found = tl.program_id(0), table + 2, 0
    count, stride = tl.load(table).to(tl.int32), tl.load(table + 1).to(tl.int32)
    while stride > 0:
        numbers = found + tl.arange(0, _FAN_OUT) * stride
        firsts = tl.load(rows + numbers * (FIELDS + 1), mask=numbers < count, other=program + 1).to(tl.int32)
        found += (tl.sum((firsts <= program).to(tl.int32), 0) - 1) * stride
        stride //= _FAN_OUT
    row = rows + found * (FIELDS + 1)
    return load_tuple(row + 1, FIELDS), program - tl.load(row).to(tl.int32)


@triton.jit
def load_tuple(first: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for number in tl.static_range(COUNT):
        values += (tl.load(first + number),)
    return values
