"""Mirrors `leanadam/rules/factored.py`."""

import triton
import triton.language as tl

from leanadam.backends.triton.floats import divide
from leanadam.backends.triton.kernels import load_tuple
from leanadam.backends.triton.parts import Part
from leanadam.backends.triton.rules.adam import ADAM
from leanadam.rules import factored

_MOST_REACH, _adams_scalars = tl.constexpr(factored.MOST_REACH), ADAM.scalars.value


@triton.jit
def _update(weights: tl.tensor, grad: tl.tensor, moments: tl.tuple, scalars: tl.tuple) -> tl.tuple:
    square_gain, _, beta1, first_gain, reach, eps = scalars
    root = moments[1]
    exp_avg = _within(moments[0] * beta1 + _within(grad * square_gain, root) * first_gain, root * reach)
    return tl.fma(grad, 0.0, divide(exp_avg, root + eps)), (exp_avg, root)


@triton.jit
def _within(values: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, -bound), bound)


@triton.jit
def _scalars(lr: tl.tensor, others: tl.tensor, step: tl.tensor, clip: tl.tensor) -> tl.tuple:
    adam = _adams_scalars(lr, others, step, clip)
    beta1, beta2 = load_tuple(others, 2)
    first_gain = (1 - beta1) / tl.sqrt(1 - beta2)
    reach = tl.where(beta1 * beta1 < beta2, first_gain * tl.sqrt(beta2 / (beta2 - beta1 * beta1)), _MOST_REACH)
    return adam[0:3] + (adam[8], beta2, beta1, first_gain, tl.minimum(reach, _MOST_REACH), adam[9])


ADAM_FACTORED = Part(update=_update, scalars=_scalars)
