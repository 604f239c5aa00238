"""AdamW with Adafactor's second moment (Shazeer and Stern, 2018): one value for each row and one for each column."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.formats.buffers import Buffers, Factored
from leanadam.rules.adam import ADAM, Adam
from leanadam.rules.base import Hyperparameters, Rule

MOST_REACH = 2.0**20


class FactoredScalars(NamedTuple):
    decay: float
    step_size: float
    moves_weights: float
    square_gain: float
    square_decay: float
    beta1: float
    first_gain: float
    reach: float
    eps: float


class AdamFactored(Rule):
    """An element's share of the factors may be far below its own mean square, which would make its step huge.

    So it gets the two bounds that always hold under Adam. The gradient's part of the second moment is at most all of
    it, and the momentum is at most `reach` times the root.
    """

    name = kernel = "adam_factored"
    keys = (*Adam.keys, "factor_embeddings")
    buffers, momentum_beta = Adam.buffers, Adam.momentum_beta
    ScalarRow = FactoredScalars
    needs_whole_tensors = True
    approximates = "adam"

    def scalars(self, h: Hyperparameters, step: int, clip: float) -> FactoredScalars:
        (beta1, beta2), adam = h.betas, ADAM.scalars(h, step, clip)
        first_gain = (1 - beta1) / math.sqrt(1 - beta2)
        # By Cauchy and Schwarz. Unless the momentum fades faster than the root, Adam has no such bound.
        reach = first_gain * math.sqrt(beta2 / (beta2 - beta1 * beta1)) if beta1 * beta1 < beta2 else MOST_REACH
        return FactoredScalars(*adam[:3], adam.second_gain, beta2, beta1, first_gain, min(reach, MOST_REACH), adam.eps)

    def update(
        self, weights: Tensor, grad: Tensor, moments: Sequence[Tensor], c: FactoredScalars
    ) -> tuple[Tensor, list[Tensor]]:
        """In the second moment's place is its root, which is this step's already."""
        root = moments[1]
        exp_avg = _within(moments[0] * c.beta1 + _within(grad * c.square_gain, root) * c.first_gain, root * c.reach)
        # A gradient that is not finite must show in its weight, as under Adam.
        return exp_avg / (root + c.eps) + grad * 0, [exp_avg, root]

    def may_be_of(self, group: Mapping[str, Any]) -> bool:
        return False

    def buffers_for(self, h: Hyperparameters) -> Buffers:
        if h.amsgrad:
            raise ValueError("amsgrad=True needs a whole second moment, and this one is factored: use AdamW4bit.")
        if h.weight_decay and not h.decoupled_weight_decay:
            raise ValueError(f"The '{self.name}' rule has no L2 decay: set decoupled_weight_decay=True.")
        return (Factored(),)

    def keeping(self, buffers: Buffers) -> Rule:
        return self if isinstance(buffers[0], Factored) else ADAM


def _within(values: Tensor, bound: Tensor) -> Tensor:
    """A NaN becomes the lower bound."""
    values = torch.where(values > -bound, values, -bound)
    return torch.where(values < bound, values, bound)
