"""The `torch` backend, with torch_npu's fused AdamW in place of the rule where the state is fp32.

The operator's scalars can express any of our coefficients: powers of zero turn its own bias correction off. AMSGrad is
left to the rule, since the operator's documentation has it replace `exp_avg_sq` and keep no maximum.
"""

from __future__ import annotations

import importlib

from leanadam.backends.base import Work
from leanadam.backends.reference import TorchBackend
from leanadam.formats import FP32
from leanadam.stored import TILE
from leanadam.weights import WIDE


class AscendBackend(TorchBackend):
    """Raises ImportError without torch_npu, which must not be imported before an `npu` tensor has been seen."""

    name = "torch, with torch_npu's fused op for fp32 state"

    def __init__(self) -> None:
        self._apply_adam_w = importlib.import_module("torch_npu").npu_apply_adam_w

    def _update(self, work: Work) -> None:
        plan, c = work.state.plan, work.coefficients
        if plan.format is not FP32 or plan.amsgrad or c.step_size == 0:
            super()._update(work)
            return
        in_place = plan.weights is WIDE and work.grad.dtype == work.weights.dtype and (c.grad_scale, c.l2) == (1, 0)
        for tile in work.state.tiles(2**30 if in_place else 4 * TILE):
            part = work.cut(tile)
            stored = part.state._replace(step=part.state.step + 1)
            weights, grad = plan.weights.load(part.weights, stored.tensors), part.grad.float()
            if c.grad_scale != 1:
                grad = grad * c.grad_scale
            if c.l2:
                grad = grad + weights * c.l2
            outputs = weights, stored.tensors["exp_avg"], stored.tensors["exp_avg_sq"]
            decay_rate = (1 - c.decay) / c.step_size
            self._apply_adam_w(
                0.0, 0.0, c.step_size, decay_rate, c.beta1, c.beta2, c.eps, grad, None, False, False, out=outputs
            )
            if plan.weights is not WIDE:
                plan.weights.store(weights, part.weights, stored.tensors, stored.noise())
