"""Loads a kernel and runs it. Each form of instruction becomes a small C function when a kernel first uses it."""

import ctypes
import functools
import hashlib
import platform
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from triton.runtime.cache import get_cache_manager

from support.emulator.instructions import FLOWS, to_c
from support.emulator.parser import Program

_HERE = Path(__file__).parent
_FLAGS = "-O2 -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv -fno-strict-aliasing"

# machine.h has these in the same order.
_FLOWS = ("plain", "whole warp", "barrier", "branch", "return")
_FAULTS = (
    None,
    "misaligned address {:#x}",
    "address {:#x} out of bounds",
    "threads that must run together have diverged",
    "an instruction for part of a warp, which the emulator doesn't know",
    "an endless loop",
)
_INSTRUCTION = np.dtype([("run", "u8"), ("control", "i4", 4), ("operands", "i4", 12)])


class _Machine(ctypes.Structure):
    _inputs = "spans span_count shared shared_bytes parameters inexact"
    _outputs = "executed fault fault_address fault_instruction fault_program"
    _fields_ = (*((name, ctypes.c_uint64) for name in f"{_inputs} {_outputs}".split()), ("own", ctypes.c_uint64 * 38))


class KernelFault(RuntimeError):
    """What would crash on a GPU, or damage another tensor."""


def _library(source, mode=ctypes.RTLD_LOCAL):
    """Compiled once, and kept in Triton's cache. A call holds Python's lock, so kernels run one at a time."""
    source = (_HERE / "machine.h").read_text() + source
    cache = get_cache_manager(hashlib.sha256(f"{platform.node()}{_FLAGS}{source}".encode()).hexdigest())
    if not (path := cache.get_file("emulator.so")):
        with tempfile.NamedTemporaryFile() as output:
            command = ["cc", *_FLAGS.split(), "-shared", "-fPIC", "-xc", "-", "-lm", "-o", output.name]
            subprocess.run(command, input=source, text=True, check=True)
            path = cache.put(Path(output.name).read_bytes(), "emulator.so")
    return ctypes.PyDLL(path, mode)


@functools.cache
def _scheduler():
    return _library((_HERE / "machine.c").read_text().replace('#include "machine.h"', ""), ctypes.RTLD_GLOBAL)


_HANDLERS = {}
"""For each form, its function's address and its flow."""


def _compile(forms):
    _scheduler()  # which the functions link to
    _HANDLERS.update({form: (0, _FLOWS.index(FLOWS[form.opcode])) for form in forms if form.opcode in FLOWS})
    new = {form: to_c(form, f"run_{number}") for number, form in enumerate(sorted(forms - _HANDLERS.keys()))}
    if new:
        library = _library("".join(code for code, _ in new.values()))
        for number, (form, (_, whole_warp)) in enumerate(new.items()):
            address = ctypes.cast(library[f"run_{number}"], ctypes.c_void_p).value
            _HANDLERS[form] = address, _FLOWS.index("whole warp" if whole_warp else "plain")


class Kernel:
    def __init__(self, ptx, warps, shared_bytes):
        program = Program(ptx)
        _compile({statement.form for statement in program.statements})
        self.name, self.parameter_count = program.name, program.parameter_count
        self._texts = [statement.text for statement in program.statements]
        self._code = np.array([_encoded(statement, program.labels) for statement in program.statements], _INSTRUCTION)
        self._initial = np.full(len(program.registers), 0xDEADBEEFDEADBEEF, np.uint64)
        self._initial[list(program.constants)] = np.array(list(program.constants.values()), np.uint64)
        self._warps, self._shared = warps, np.empty(shared_bytes, np.uint8)

    def run(self, grid, parameters, spans, inexact=False):
        """Returns how many instructions the warps executed. `parameters` holds eight bytes for each."""
        registers = np.tile(self._initial.repeat(32), self._warps)
        parameters = np.frombuffer(parameters.ljust(8 * self.parameter_count, b"\0"), np.uint8)
        machine = _Machine(
            spans.ctypes.data, len(spans), self._shared.ctypes.data, len(self._shared), parameters.ctypes.data, inexact
        )
        sizes = len(self._initial), self._warps, (ctypes.c_uint32 * 3)(*grid)
        _scheduler().run_grid(ctypes.byref(machine), self._code.ctypes, registers.ctypes, *sizes)
        if machine.fault:
            problem, text = _FAULTS[machine.fault].format(machine.fault_address), self._texts[machine.fault_instruction]
            raise KernelFault(f"{self.name}, program {machine.fault_program}: {problem}, at `{text}`")
        return machine.executed


def _encoded(statement, labels):
    address, flow = _HANDLERS[statement.form]
    control = flow, statement.guard, statement.negated, labels[statement.label] if statement.label else 0
    return address, control, statement.operands + [0] * (12 - len(statement.operands))
