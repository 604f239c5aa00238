"""The `torch` backend, with torch_npu's fused AdamW in place of the rule where the state is fp32.

The operator's scalars can express any of our coefficients: powers of zero turn its own bias correction off. AMSGrad is
left to the rule, since the operator's documentation has it replace `exp_avg_sq` and keep no maximum.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.backends.reference import TorchBackend
from leanadam.formats import FP32
from leanadam.formats.buffers import AdamPair
from leanadam.formats.coding import Coding
from leanadam.rules import Rule
from leanadam.tensors.layout import TILE


class AscendBackend(TorchBackend):
    """Raises ImportError without torch_npu, which must not be imported before an `npu` tensor has been seen."""

    name = "torch, with torch_npu's fused op for fp32 state"

    def __init__(self) -> None:
        self._apply_adam_w = importlib.import_module("torch_npu").npu_apply_adam_w

    def most_elements(self, coding: Coding, device: torch.device) -> int | None:
        return 4 * TILE if _is_fused(coding) else super().most_elements(coding, device)

    def _update(
        self, rule: Rule, coding: Coding, weights: Tensor, grad: Tensor, moments: Sequence[Tensor], c: Any
    ) -> tuple[Tensor, Sequence[Tensor]]:
        if not _is_fused(coding) or c.step_size == 0:
            return super()._update(rule, coding, weights, grad, moments, c)
        if c.grad_scale != 1:
            grad = grad * c.grad_scale
        if c.l2:
            grad = grad + weights * c.l2
        outputs, decay_rate = tuple(each.clone() for each in (weights, *moments)), (1 - c.decay) / c.step_size
        self._apply_adam_w(
            0.0, 0.0, c.step_size, decay_rate, c.beta1, c.beta2, c.eps, grad, None, False, False, out=outputs
        )
        return outputs[0], outputs[1:]


def _is_fused(coding: Coding) -> bool:
    return coding.format is FP32 and coding.buffers == (AdamPair(),)
