"""The `torch` backend, with torch_npu's fused AdamW in place of the rule where the state is fp32.

The operator's scalars can express any of our coefficients: powers of zero turn its own bias correction off. AMSGrad is
left to the rule, since the operator's documentation has it replace `exp_avg_sq` and keep no maximum.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from leanadam.backends.base import Scalars, Work
from leanadam.backends.reference import TorchBackend
from leanadam.formats import FP32
from leanadam.formats.buffers import AdamPair
from leanadam.formats.coding import Coding
from leanadam.rules import Rule


def is_fused(rule: Rule, coding: Coding) -> bool:
    return rule.kernel == "adam" and coding.format is FP32 and coding.buffers == (AdamPair(),)


class AscendBackend(TorchBackend):
    """For 16-bit weights. Rounding them can still run out of memory, so the operator gets copies of the moments.

    Raises ImportError without torch_npu, which must not be imported before an `npu` tensor has been seen.
    """

    name = "torch, with torch_npu's fused op for fp32 state"

    def __init__(self, scratch_budget: int) -> None:
        super().__init__(scratch_budget)
        self._operator = importlib.import_module("torch_npu").npu_apply_adam_w

    def _apply_rule(
        self, rule: Rule, weights: Tensor, grad: Tensor, moments: Sequence[Tensor], c: Any
    ) -> tuple[Tensor, Sequence[Tensor]]:
        if c.step_size == 0:
            return super()._apply_rule(rule, weights, grad, moments, c)
        moments = [moment.clone() for moment in moments]
        self._update_in_place(weights, grad, moments, c)
        return weights, moments

    def _update_in_place(self, weights: Tensor, grad: Tensor, moments: Sequence[Tensor], c: Any) -> None:
        grad = grad.float() if c.grad_scale == 1 else grad.float() * c.grad_scale
        if c.l2:
            grad = grad + weights * c.l2
        decay_rate, outputs = (1 - c.decay) / c.step_size, (weights, *moments)
        self._operator(
            0.0, 0.0, c.step_size, decay_rate, c.beta1, c.beta2, c.eps, grad, None, False, False, out=outputs
        )


class InPlaceAscendBackend(AscendBackend):
    """For fp32 weights. A launch writes by one call of the operator, and so needs no copies to be atomic."""

    takes_batches = False

    def _launch(self, rule: Rule, works: Sequence[Work], scalars: Scalars) -> None:
        ((weights, grad, state, row, *_),) = works
        c = rule.ScalarRow(*scalars.rows[row][0])
        if c.step_size == 0:
            super()._launch(rule, works, scalars)
        else:
            self._update_in_place(weights, grad, [state.tensors[name] for name in state.coding.names], c)
