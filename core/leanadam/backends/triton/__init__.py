"""The `triton` backend: fused GPU kernels, composed from device functions that mirror `rules/` and `formats/`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 4):
    raise ImportError(f"it needs Triton 3.4 or later, and this is {triton.__version__}")
if not isinstance(tl.sum, triton.JITFunction):
    raise ImportError("TRITON_INTERPRET is set")

from leanadam.backends.base import Launch, Work
from leanadam.backends.triton import factor_sums, kernels, launch, norms, scalars
from leanadam.backends.triton.families import Family
from leanadam.backends.triton.formats.lossless import launch as lossless
from leanadam.formats.coding import Coding
from leanadam.rules import Rule


class TritonBackend:
    name = "triton"
    takes_batches = takes_device_scalars = True
    is_emulated = False
    """Whether Triton's driver runs kernels on CPU tensors, as the one in the tests does."""

    def rehearse_step(
        self, device: torch.device, rule: Rule, coding: Coding, dtype: torch.dtype, grad_dtype: torch.dtype
    ) -> None:
        """Compiles and launches every kernel that such a parameter can need, so that none fails in mid-step."""
        launch.rehearse(Family(rule, coding, dtype, grad_dtype), device)
        if coding.resized:
            lossless.rehearse(device)

    def rehearse_sums(self, device: torch.device, dtype: torch.dtype) -> None:
        norms.rehearse(dtype, device)

    def most_elements(self, coding: Coding, device: torch.device) -> int | None:
        return lossless.MOST_ELEMENTS if coding.resized else None

    def prepare(self, rule: Rule, works: Sequence[Work]) -> Launch:
        if works[0].state.coding.resized:
            return functools.partial(lossless.step_pages, rule)
        return launch.StepLaunch(rule, works[0].weights.device)

    def derives_scalars(self, rule: Rule) -> bool:
        return scalars.is_derivable(rule)

    prepare_scalars = scalars.Derivation
    prepare_factor_sums = factor_sums.FactorSums
    prepare_sums = norms.Sums
    upload = staticmethod(kernels.upload)

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        return norms.sum_squares(tensors, finite_only)
