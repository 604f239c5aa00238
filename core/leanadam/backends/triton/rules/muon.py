"""Mirrors the part of `leanadam/rules/muon.py` that goes element by element."""

import triton
import triton.language as tl

from leanadam.backends.triton.kernels import load_tuple
from leanadam.backends.triton.parts import Part
from leanadam.rules import muon

_GREATEST_GRADIENT = tl.constexpr(muon.GREATEST_GRADIENT)


@triton.jit
def _update(weights: tl.tensor, grad: tl.tensor, moments: tl.tuple, scalars: tl.tuple) -> tl.tuple:
    grad_scale, momentum, gain, momentum_share, grad_share = scalars
    grad *= grad_scale
    usable = tl.where(tl.abs(grad) <= _GREATEST_GRADIENT, grad, 0.0)
    buffer = moments[0] * momentum + usable * gain
    return buffer * momentum_share + usable * grad_share + grad * 0.0, (buffer,)


@triton.jit
def _scalars(lr: tl.tensor, others: tl.tensor, step: tl.tensor, clip: tl.tensor) -> tl.tuple:
    weight_decay, momentum, nesterov, maximize = load_tuple(others, 4)
    grad_scale, momentum_share = tl.where(maximize != 0, -clip, clip), tl.where(nesterov != 0, momentum, 1.0)
    return 1 - lr * weight_decay, lr, lr != 0, grad_scale, momentum, 1 - momentum, momentum_share, 1 - momentum_share


MUON = Part(update=_update, scalars=_scalars)
