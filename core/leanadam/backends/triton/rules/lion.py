"""Mirrors `leanadam/rules/lion.py`."""

import triton
import triton.language as tl

from leanadam.backends.triton.kernels import load_tuple
from leanadam.backends.triton.parts import Part


@triton.jit
def _update(weights: tl.tensor, grad: tl.tensor, moments: tl.tuple, scalars: tl.tuple) -> tl.tuple:
    beta1, first_gain, beta2, second_gain = scalars
    mixed = moments[0] * beta1 + grad * first_gain
    direction = tl.where(mixed > 0, 1.0, tl.where(mixed < 0, -1.0, mixed))
    return direction, (moments[0] * beta2 + grad * second_gain,)


@triton.jit
def _scalars(lr: tl.tensor, others: tl.tensor, step: tl.tensor, clip: tl.tensor) -> tl.tuple:
    beta1, beta2, weight_decay, maximize = load_tuple(others, 4)
    gain = tl.where(maximize != 0, -clip, clip)
    return 1 - lr * weight_decay, lr, lr != 0, beta1, (1 - beta1) * gain, beta2, (1 - beta2) * gain


LION = Part(update=_update, scalars=_scalars)
