"""The maths. Every rule is Adam's update with its own coefficients, so each backend writes the update once."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

RULES = ("adam", "rms_scaled")

LEAST_RMS = 1e-3
_TINY = torch.finfo(torch.float32).tiny
# A second moment under `_TINY` may become zero, as it does in a GPU's root, while the first does not.
_LEAST_EPS = math.sqrt(_TINY)


class Hyperparameters(NamedTuple):
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    amsgrad: bool
    maximize: bool
    decoupled_weight_decay: bool
    bias_correction: bool
    rule: str


class Moments(NamedTuple):
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None = None

    def present(self) -> list[Tensor]:
        return [moment for moment in self if moment is not None]


class Coefficients(NamedTuple):
    """The scalars of one parameter's step, in the order that kernels take them."""

    grad_scale: float
    l2: float
    beta1: float
    first_gain: float
    beta2: float
    second_gain: float
    eps: float
    decay: float
    step_size: float
    moves_weights: bool


def coefficients(options: Hyperparameters, step: int, clip: float) -> Coefficients:
    """The coefficients of step number `step`, counted from 1."""
    beta1, beta2 = options.betas
    first, second = (1 - beta1**step, math.sqrt(1 - beta2**step)) if options.bias_correction else (1.0, 1.0)
    decoupled = options.decoupled_weight_decay
    grad_scale = -clip if options.maximize else clip
    l2 = 0.0 if decoupled or options.weight_decay < _TINY else options.weight_decay
    gain = 1.0 if l2 else grad_scale  # with nothing to add to the gradient, scaling it takes no pass of its own
    decay = 1 - options.lr * options.weight_decay if decoupled else 1.0
    # The RMS-scaled rule adds eps before the bias correction, and decays the weights after the step.
    adam = options.rule == "adam"
    return Coefficients(
        grad_scale=grad_scale,
        l2=l2,
        beta1=beta1,
        first_gain=(1 - beta1) * gain,
        beta2=beta2,
        second_gain=math.sqrt(1 - beta2) * gain,
        eps=max(options.eps * (second if adam else 1), _LEAST_EPS),
        decay=decay,
        step_size=options.lr * second / first * (1 if adam else decay),
        moves_weights=options.lr != 0,
    )


def scaled_by_rms(c: Coefficients, rms: float) -> Coefficients:
    """FlashT5's rule, which takes Adafactor's relative step size (Shazeer and Stern, 2018) into Adam."""
    return c._replace(step_size=c.step_size * max(LEAST_RMS, rms))


def update(weights: Tensor, grad: Tensor, moments: Moments, c: Coefficients) -> tuple[Tensor, Moments]:
    """New weights and moments (Kingma and Ba, 2015; decoupled decay: Loshchilov and Hutter, 2019).

    Each operation rounds once, with no fused multiply-add, so that a kernel can match it bit for bit.
    """
    if c.l2:
        grad = grad * c.grad_scale + weights * c.l2
    exp_avg = moments.exp_avg * c.beta1 + grad * c.first_gain
    exp_avg_sq = moments.exp_avg_sq * c.beta2 + (grad * c.second_gain).square()
    largest = moments.max_exp_avg_sq
    if largest is not None:
        largest = torch.where(largest >= exp_avg_sq, largest, exp_avg_sq)
    denominator = _sqrt(exp_avg_sq if largest is None else largest) + c.eps
    return weights * c.decay - exp_avg / denominator * c.step_size, Moments(exp_avg, exp_avg_sq, largest)


def _sqrt(values: Tensor) -> Tensor:
    # On the CPU torch's fp32 root is MKL's, which is not correctly rounded.
    return values.double().sqrt().to(values.dtype) if values.is_cpu else values.sqrt()
