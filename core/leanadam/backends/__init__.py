"""Chooses the backend for each tensor."""

from __future__ import annotations

import functools
import warnings

import torch

from leanadam.backends.ascend import AscendBackend
from leanadam.backends.base import Backend, Work
from leanadam.backends.native import DTYPES, NativeBackend
from leanadam.backends.reference import TorchBackend
from leanadam.choices import one_of

_REMEDY = "Install a C++ compiler (GCC or Clang), then reinstall leanadam with pip's --no-cache-dir"


class Backends:
    """One optimizer's backends."""

    def __init__(self, requested: str, cpu_threads: int | None) -> None:
        self._requested = one_of("backend", requested, ("auto", "native", "torch"))
        self._torch = TorchBackend()
        self._native: NativeBackend | None = None
        self._failure = ""
        if self._requested != "torch":
            try:
                self._native = NativeBackend(cpu_threads)
            except ImportError as error:
                self._failure = f"leanadam's native kernel is not available ({error})"
                if self._requested == "native":
                    raise RuntimeError(f"{self._failure}. {_REMEDY}, or use backend='auto'.") from error

    def choose(self, device: torch.device, dtype: torch.dtype, subclass: bool = False) -> Backend:
        """The backend that updates a parameter on `device`. Raises if the forced one can't."""
        if self._requested == "torch":
            return self._torch
        obstacle = _native_obstacle(device, dtype, subclass)
        if obstacle and self._requested == "native":
            raise RuntimeError(f"backend='native' can't update {obstacle}: use backend='auto'")
        if device.type == "npu" and dtype != torch.float64:
            return self._ascend
        if not obstacle and self._native is None:
            _warn_once(f"{self._failure}, so steps run on the much slower 'torch' backend. {_REMEDY}.")
        return self.best_for(device, dtype, subclass)

    @functools.cached_property
    def _ascend(self) -> Backend:
        try:
            return AscendBackend()
        except (ImportError, AttributeError) as error:
            _warn_once(
                f"torch_npu's fused AdamW is not available ({error}), so fp32 state gets the slower 'torch' backend."
            )
            return self._torch

    def best_for(self, device: torch.device, dtype: torch.dtype, subclass: bool = False) -> Backend:
        """The fastest of the allowed backends that can read such a tensor."""
        return self._native if self._native and not _native_obstacle(device, dtype, subclass) else self._torch


def _native_obstacle(device: torch.device, dtype: torch.dtype, subclass: bool) -> str | None:
    if device.type != "cpu":
        return f"a tensor on {device}"
    if dtype not in DTYPES:
        return f"a {dtype} tensor"
    return "a tensor subclass" if subclass else None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


__all__ = ["Backend", "Backends", "Work"]
