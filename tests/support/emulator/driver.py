"""A Triton driver for a GPU that isn't there. Triton's own JIT compiles for an H100, and the emulator runs the PTX."""

import collections
import dataclasses
import os
import struct

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.cache import get_cache_manager

from support.emulator.kernel import Kernel

_PACKING = {"fp32": "<f4x", "fp64": "<d"}


@dataclasses.dataclass
class Record:
    launches: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    """By the kernel's name."""
    loaded: int = 0
    """Kernels that this process has compiled, or taken from Triton's cache."""
    instructions: int = 0
    """That warps have executed."""
    inexact: bool = False
    """Set it, and fast roots and divisions err by up to one unit in the last place, as a GPU's do."""


RECORD = Record()


class Immediate:
    """The stream of CPU tensors."""

    def submit(self, kind, run):
        run()


class Launcher:
    def __init__(self, source, metadata):
        with open(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")) as file:
            self._kernel = Kernel(file.read(), metadata.num_warps, metadata.shared)
        self._types = tuple(source.signature.values())
        RECORD.loaded += 1

    def __call__(self, x, y, z, stream, function, metadata, launch_metadata, on_enter, on_exit, *arguments):
        parameters = _packed(self._types, arguments)
        spans, storages = triton.runtime.driver.active.memory.snapshot()
        RECORD.launches[self._kernel.name] += 1

        def run(alive=storages, inexact=RECORD.inexact):
            RECORD.instructions += self._kernel.run((x, y, z), parameters, spans, inexact)

        stream.submit("compute", run)


def _packed(kind, value):
    if isinstance(kind, tuple):
        return b"".join(_packed(*pair) for pair in zip(kind, value, strict=True))
    if kind == "constexpr":
        return b""
    if kind[0] in "*iu":
        return struct.pack("<Q", (value.data_ptr() if hasattr(value, "data_ptr") else value) % 2**64)
    return struct.pack(_PACKING[kind], value)


class Driver:
    launcher_cls = Launcher

    def __init__(self, memory, current_stream=Immediate):
        self.memory, self._current_stream, self.utils = memory, current_stream, self

    def activate(self):
        # Nothing here runs machine code, so the assembler's time is saved. The cache is apart from real kernels'.
        CUDABackend.make_cubin = lambda *_: b"not assembled"
        CUDABackend.hash = lambda backend: f"emulated {backend.target.arch}"
        os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # which takes a third of the compiler's time
        triton.runtime.driver.set_active(self)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return self._current_stream()

    def get_current_target(self):
        return GPUTarget("cuda", int(os.environ.get("LEANADAM_TEST_ARCH", 90)), 32)

    def get_device_properties(self, device):
        """With one multiprocessor, small tensors get programs as long as large ones do on a GPU."""
        return {"max_shared_mem": 232448, "multiprocessor_count": 1, "warpSize": 32}

    def load_binary(self, name, binary, shared_bytes, device):
        """A module, a function, its registers, its spills and its most threads."""
        return name, name, 0, 0, 1024

    def unload_module(self, module):
        pass
