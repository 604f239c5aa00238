"""Adam (Kingma and Ba, 2015), with decoupled decay (Loshchilov and Hutter, 2019) and AMSGrad (Reddi et al., 2018)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.formats.buffers import AdamPair, Positive
from leanadam.rules.base import Hyperparameters, Rule
from leanadam.tensors.floats import exact_sqrt

_TINY = torch.finfo(torch.float32).tiny
# A second moment under `_TINY` may become zero, as it does in a GPU's root, while the first does not.
_LEAST_EPS = math.sqrt(_TINY)


class AdamScalars(NamedTuple):
    decay: float
    step_size: float
    moves_weights: float
    grad_scale: float
    l2: float
    beta1: float
    first_gain: float
    beta2: float
    second_gain: float
    eps: float


class Adam(Rule):
    name = kernel = "adam"
    keys = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay", "bias_correction")
    buffers = (AdamPair(), Positive(("max_exp_avg_sq",), option="amsgrad", starts_as="exp_avg_sq"))
    ScalarRow = AdamScalars
    momentum_beta = 0
    is_elementwise = True

    def scalars(self, h: Hyperparameters, step: int, clip: float) -> AdamScalars:
        beta1, beta2 = h.betas
        first, second = (1 - beta1**step, math.sqrt(1 - beta2**step)) if h.bias_correction else (1.0, 1.0)
        grad_scale = -clip if h.maximize else clip
        l2 = 0.0 if h.decoupled_weight_decay or h.weight_decay < _TINY else h.weight_decay
        gain = 1.0 if l2 else grad_scale  # with nothing to add to the gradient, scaling it takes no pass of its own
        return AdamScalars(
            decay=1 - h.lr * h.weight_decay if h.decoupled_weight_decay else 1.0,
            step_size=h.lr * second / first,
            moves_weights=h.lr != 0,
            grad_scale=grad_scale,
            l2=l2,
            beta1=beta1,
            first_gain=(1 - beta1) * gain,
            beta2=beta2,
            second_gain=math.sqrt(1 - beta2) * gain,
            eps=max(h.eps * second, _LEAST_EPS),
        )

    def update(
        self, weights: Tensor, grad: Tensor, moments: Sequence[Tensor], c: AdamScalars
    ) -> tuple[Tensor, list[Tensor]]:
        if c.l2:
            grad = grad * c.grad_scale + weights * c.l2
        exp_avg = moments[0] * c.beta1 + grad * c.first_gain
        exp_avg_sq = moments[1] * c.beta2 + (grad * c.second_gain).square()
        updated = [exp_avg, exp_avg_sq, *(torch.where(old >= exp_avg_sq, old, exp_avg_sq) for old in moments[2:])]
        return exp_avg / (exact_sqrt(updated[-1]) + c.eps), updated

    def may_be_of(self, group: Mapping[str, Any]) -> bool:
        return all(key in group for key in ("lr", "betas", "eps", "weight_decay"))


ADAM = Adam()


class RmsScaled(Adam):
    """FlashT5's rule, which takes Adafactor's relative step size (Shazeer and Stern, 2018) into Adam."""

    name = "rms_scaled"
    needs_whole_tensors = True
    least_rms = 1e-3

    def scalars(self, h: Hyperparameters, step: int, clip: float) -> AdamScalars:
        """It adds eps before the bias correction, and decays the weights after the step."""
        c = super().scalars(h, step, clip)
        return c._replace(eps=max(h.eps, _LEAST_EPS), step_size=c.step_size * c.decay)
