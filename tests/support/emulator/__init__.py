"""Runs the PTX that Triton compiles for a GPU, on the CPU, and checks each access for alignment and bounds.

It models what each instruction computes. It doesn't model NVIDIA's assembler, the order in which other threads see
writes, or time. This file holds all that it knows of leanadam.
"""

import contextlib
import functools
from unittest import mock

import torch

from support.emulator.driver import RECORD, Driver
from support.emulator.kernel import KernelFault
from support.emulator.memory import Memory
from support.emulator.parser import UnknownInstruction

__all__ = ["RECORD", "KernelFault", "UnknownInstruction", "run_on_cpu_tensors", "simulated_gpu"]


@functools.cache
def run_on_cpu_tensors():
    """From now on `backend="triton"` takes CPU tensors."""
    from leanadam.backends.triton import TritonBackend

    memory = Memory()
    torch.Tensor.data_ptr = lambda tensor: memory.address_of(tensor)
    Driver(memory).activate()
    TritonBackend.is_emulated = True


_DEVICE_MEMORY = Memory()


@contextlib.contextmanager
def simulated_gpu():
    """The simulated accelerator becomes a GPU: `backend="auto"` picks Triton, whose kernels queue on its streams."""
    from leanadam import backends
    from support.simulated import accelerator

    Driver(_DEVICE_MEMORY, accelerator.MODULE.current_stream).activate()
    with (
        mock.patch.object(accelerator.METER, "is_ascend", False),
        mock.patch.object(accelerator.DeviceTensor, "data_ptr", lambda self: _DEVICE_MEMORY.address_of(self.values)),
        mock.patch.dict(backends._KERNEL_FOR, npu="triton"),
    ):
        yield torch.device("npu", 0)
