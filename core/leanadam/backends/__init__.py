"""Chooses the backend for each tensor."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from leanadam.backends.ascend import AscendBackend, InPlaceAscendBackend, is_fused
from leanadam.backends.base import Backend, Launch, Scalars, Work
from leanadam.backends.native import DTYPES, NativeBackend
from leanadam.backends.probe import check_step
from leanadam.backends.reference import TorchBackend
from leanadam.backends.scratch import MOST_SCRATCH
from leanadam.formats.coding import Coding
from leanadam.rules import Rule

if TYPE_CHECKING:
    from leanadam.backends.triton import TritonBackend

_KERNEL_FOR = {"cpu": "native", "cuda": "triton", "xpu": "triton"}  # ROCm's devices are "cuda" too
_REMEDIES = {
    "native": "Install a C++ compiler (GCC or Clang), then reinstall leanadam with pip's --no-cache-dir",
    "triton": "Install the Triton that your torch asks for, and a C compiler and Python's headers for its launcher",
}


class Backends:
    """One optimizer's backends."""

    def __init__(self, requested: str, cpu_threads: int | None, scratch_budget: int = MOST_SCRATCH) -> None:
        self._requested, self._scratch_budget = requested, scratch_budget
        self.portable = TorchBackend(scratch_budget)
        self._native: NativeBackend | None = None
        self._triton: TritonBackend | None = None
        self.failures: dict[str, str] = {}
        """Why a kernel is not in use, by its name."""
        if self._requested in ("auto", "native"):
            try:
                self._native = NativeBackend(cpu_threads)
            except ImportError as error:
                self._fail("native", error)
        if self._requested == "triton":
            self._load_triton()

    def choose(
        self,
        device: torch.device,
        rule: Rule,
        coding: Coding,
        dtype: torch.dtype,
        grad_dtype: torch.dtype,
        subclass: bool = False,
    ) -> Backend:
        """The backend that updates a parameter on `device`. Raises if the forced one can't, or the probe fails."""
        name, grad_dtype = self._kernel_name(device), grad_dtype if grad_dtype in DTYPES else torch.float32
        step = device, rule, coding, dtype, grad_dtype

        def rehearse(triton: TritonBackend) -> None:
            triton.rehearse_step(*step)
            check_step(triton, *step)

        backend: Backend = self.portable
        if name == "torch":
            if self._requested == "auto" and device.type == "npu" and is_fused(rule, coding):
                backend = self._ascend.get(dtype, backend)
        elif not (obstacle := self._obstacle(name, device, dtype, subclass)):
            backend = self._kernel(name, device, rehearse)
        elif self._requested != "auto":
            raise RuntimeError(f"backend='{name}' can't update {obstacle}: use backend='auto'")
        try:
            check_step(backend, *step)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # also of an operator that the device lacks
            raise RuntimeError(
                f"state='{coding.format.name}' with {dtype} weights doesn't work on {device.type} ({error}). "
                "Use placement='cpu', which updates on the host, or another state format"
            ) from error
        return backend

    def for_sums(self, device: torch.device, dtype: torch.dtype) -> Backend:
        """The fastest of the allowed backends that can read such a plain tensor."""
        name = self._kernel_name(device)
        if self._obstacle(name, device, dtype, subclass=False):
            return self.portable
        return self._kernel(name, device, lambda triton: triton.rehearse_sums(device, dtype))

    def reason(self, device: torch.device) -> str:
        """For the choice that has been made for `device`."""
        name = self._kernel_name(device)
        if name in self.failures:
            return f"{self.failures[name]}. {_REMEDIES[name]}"
        if name == "native":
            return (
                "LEANADAM_ISA asks for it"
                if os.environ.get("LEANADAM_ISA")
                else "that is the best instruction set that this processor and this build share"
            )
        return "its kernel compiles and runs there" if name == "triton" else f"leanadam has no kernel for {device.type}"

    def _kernel(self, name: str, device: torch.device, rehearse: Callable[[TritonBackend], None]) -> Backend:
        if name == "triton" and (triton := self._load_triton()):
            try:
                if device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64:
                    triton.takes_device_scalars = False  # which are fp64
                rehearse(triton)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # of Triton's compiler, of the C compiler, or of the driver
                self._fail("triton", error)
        if name in self.failures:
            _warn_once(f"{self.failures[name]}, so steps run on the much slower 'torch' backend. {_REMEDIES[name]}.")
        return (self._native if name == "native" else self._triton) or self.portable

    def _kernel_name(self, device: torch.device) -> str:
        return _KERNEL_FOR.get(device.type, "torch") if self._requested == "auto" else self._requested

    def _obstacle(self, name: str, device: torch.device, dtype: torch.dtype, subclass: bool) -> str | None:
        is_emulated = self._triton is not None and self._triton.is_emulated
        if (device.type != "cpu") if is_emulated else (_KERNEL_FOR.get(device.type) != name):
            return f"a tensor on {device}"
        if dtype not in DTYPES:
            return f"a {dtype} tensor"
        return "a tensor subclass" if subclass else None

    def _load_triton(self) -> TritonBackend | None:
        """Importing Triton takes a second, which a run on the CPU is spared."""
        if self._triton is None and "triton" not in self.failures:
            try:
                self._triton = importlib.import_module("leanadam.backends.triton").TritonBackend()
            except Exception as error:  # a Triton that doesn't suit this Python can raise anything
                self._fail("triton", error)
        return self._triton

    def _fail(self, name: str, error: Exception) -> None:
        lines = (str(error).strip() or type(error).__name__).splitlines()
        reason = lines[-1 if type(error).__name__ == "CompilationError" else 0]  # which starts by quoting the source
        failure = f"leanadam's {name} kernel is not available ({reason})"
        if self._requested == name:
            raise RuntimeError(f"{failure}. {_REMEDIES[name]}, or use backend='auto'.") from error
        self.failures[name] = failure
        if name == "triton":
            self._triton = None

    @functools.cached_property
    def _ascend(self) -> dict[torch.dtype, Backend]:
        """By the weights' dtype."""
        try:
            narrow, wide = AscendBackend(self._scratch_budget), InPlaceAscendBackend(self._scratch_budget)
        except (ImportError, AttributeError) as error:
            _warn_once(
                f"torch_npu's fused AdamW is not available ({error}), so fp32 state gets the slower 'torch' backend."
            )
            return {}
        return {torch.bfloat16: narrow, torch.float16: narrow, torch.float32: wide}


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


__all__ = ["Backend", "Backends", "Launch", "Scalars", "Work"]
