"""Mirrors `leanadam/rules/adam.py`. On a GPU the root is the fast one, as the division is."""

import triton
import triton.language as tl

from leanadam.backends.triton.floats import divide
from leanadam.backends.triton.parts import Part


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


ADAM = RMS_SCALED = Part(update=_update)
