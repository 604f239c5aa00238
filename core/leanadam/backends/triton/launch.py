"""Launches a kernel on many tensors at once.

A kernel takes a table of int64 and otherwise only compile-time constants, so no size or hyperparameter can make Triton
compile again. The table has each tensor's first program, for `MOST_TENSORS` of them, and then a row for each tensor.
"""

import contextlib
import functools
from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

INTERPRETED = not isinstance(tl.sum, triton.JITFunction)
"""Whether TRITON_INTERPRET=1 was set when Triton was imported. Kernels then run on the CPU, in NumPy."""

MOST_TENSORS = tl.constexpr(128)


class Kernel(NamedTuple):
    function: Any
    constants: Mapping[str, Any]
    threads: int
    registers: int | None = None
    """That a thread may take. Left to itself, NVIDIA's assembler at times spills a few to fit in more warps."""

    def options(self, warp_size: int, is_amd: bool) -> dict[str, Any]:
        # A fused multiply-add would round differently wherever the compiler chose one, and tiling must change no bit.
        # Integers wrap on purpose, which TRITON_DEBUG would take for a fault.
        shared = {"num_warps": max(self.threads // warp_size, 1), "enable_fp_fusion": False, "sanitize_overflow": False}
        return shared if is_amd else shared | {"maxnreg": self.registers}


class Row(NamedTuple):
    programs: int
    fields: bytes


def row(programs: int, integers: Sequence[int], floats: Sequence[float] = ()) -> Row:
    return Row(programs, array("q", integers).tobytes() + array("f", floats).tobytes())


@functools.cache
def warp_size(device: torch.device) -> int:
    return 32 if device.type == "cpu" else int(torch.cuda.get_device_properties(device).warp_size)


def launch(kernel: Kernel, rows: Sequence[Row], device: torch.device) -> None:
    """On the device's current stream, with no wait for it."""
    on_gpu = device.type != "cpu"
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
        options = kernel.options(warp_size(device), is_amd=torch.version.hip is not None)
        for start in range(0, len(rows), MOST_TENSORS.value):
            part = rows[start : start + MOST_TENSORS.value]
            *firsts, programs = accumulate((each.programs for each in part), initial=0)
            firsts += [programs] * (MOST_TENSORS.value - len(part))
            contents = bytearray(array("q", firsts).tobytes() + b"".join(each.fields for each in part))
            table = torch.frombuffer(contents, dtype=torch.int64)
            # torch's allocators hand out neither copy again before the stream has finished with it.
            table = table.pin_memory().to(device, non_blocking=True) if on_gpu else table
            kernel.function[(programs,)](table, **kernel.constants, **options)


@triton.jit
def find_row(table: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """This program's row, and its number among that row's programs."""
    program = tl.program_id(0)
    number = tl.sum((tl.load(table + tl.arange(0, MOST_TENSORS)) <= program).to(tl.int32), 0) - 1
    return table + MOST_TENSORS + number * WIDTH, program - tl.load(table + number).to(tl.int32)
