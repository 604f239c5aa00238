"""Mirrors `leanadam/rules/adam.py`. On a GPU the root is the fast one, as the division is."""

import triton
import triton.language as tl

from leanadam.backends.triton.floats import divide, power
from leanadam.backends.triton.kernels import load_tuple
from leanadam.backends.triton.parts import Part

_TINY, _LEAST_EPS = tl.constexpr(2.0**-126), tl.constexpr(2.0**-63)


@triton.jit
def _update(weights: tl.tensor, grad: tl.tensor, moments: tl.tuple, scalars: tl.tuple) -> tl.tuple:
    grad_scale, l2, beta1, first_gain, beta2, second_gain, eps = scalars
    while l2 > 0:  # runs once at most: an `if` this short would cost its instructions even when it is false
        grad, l2 = grad * grad_scale + weights * l2, l2 - l2
    scaled = grad * second_gain
    exp_avg, exp_avg_sq = moments[0] * beta1 + grad * first_gain, moments[1] * beta2 + scaled * scaled
    if len(moments) == 3:  # AMSGrad
        moments = exp_avg, exp_avg_sq, tl.where(moments[2] >= exp_avg_sq, moments[2], exp_avg_sq)
    else:
        moments = exp_avg, exp_avg_sq
    return divide(exp_avg, tl.sqrt(moments[len(moments) - 1]) + eps), moments


@triton.jit
def _scalars(lr: tl.tensor, others: tl.tensor, step: tl.tensor, clip: tl.tensor) -> tl.tuple:
    beta1, beta2, eps, weight_decay, _, maximize, decoupled, bias_correction = load_tuple(others, 8)
    first = tl.where(bias_correction != 0, 1 - power(beta1, step), 1.0)
    second = tl.where(bias_correction != 0, tl.sqrt(1 - power(beta2, step)), 1.0)
    grad_scale = tl.where(maximize != 0, -clip, clip)
    l2 = tl.where((decoupled != 0) | (weight_decay < _TINY), 0.0, weight_decay)
    gain, decay = tl.where(l2 != 0, 1.0, grad_scale), tl.where(decoupled != 0, 1 - lr * weight_decay, 1.0)
    first_gain, second_gain, eps = (1 - beta1) * gain, tl.sqrt(1 - beta2) * gain, tl.maximum(eps * second, _LEAST_EPS)
    return decay, lr * second / first, lr != 0, grad_scale, l2, beta1, first_gain, beta2, second_gain, eps


@triton.jit
def _rms_scaled_scalars(lr: tl.tensor, others: tl.tensor, step: tl.tensor, clip: tl.tensor) -> tl.tuple:
    own = _scalars(lr, others, step, clip)
    return (own[0], own[1] * own[0]) + own[2:9] + (tl.maximum(tl.load(others + 2), _LEAST_EPS),)


ADAM, RMS_SCALED = Part(update=_update, scalars=_scalars), Part(update=_update, scalars=_rms_scaled_scalars)
