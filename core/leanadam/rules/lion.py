"""Lion (Chen et al., 2023): every weight moves by the same amount, against the sign of a momentum."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.formats.buffers import Signed
from leanadam.rules.base import Hyperparameters, Rule


class LionScalars(NamedTuple):
    decay: float
    step_size: float
    moves_weights: float
    beta1: float
    first_gain: float
    beta2: float
    second_gain: float


class Lion(Rule):
    name = kernel = "lion"
    keys = ("lr", "betas", "weight_decay", "maximize")
    buffers = (Signed(("exp_avg",)),)
    ScalarRow = LionScalars
    momentum_beta = 1
    is_elementwise = True

    def scalars(self, h: Hyperparameters, step: int, clip: float) -> LionScalars:
        beta1, beta2 = h.betas
        gain = -clip if h.maximize else clip
        return LionScalars(
            decay=1 - h.lr * h.weight_decay,
            step_size=h.lr,
            moves_weights=h.lr != 0,
            beta1=beta1,
            first_gain=(1 - beta1) * gain,
            beta2=beta2,
            second_gain=(1 - beta2) * gain,
        )

    def update(
        self, weights: Tensor, grad: Tensor, moments: Sequence[Tensor], c: LionScalars
    ) -> tuple[Tensor, list[Tensor]]:
        (exp_avg,) = moments
        mixed = exp_avg * c.beta1 + grad * c.first_gain
        # torch's sign of a NaN is 0, which would freeze the weight and show nothing.
        direction = torch.where(mixed.abs() > 0, mixed.sign(), mixed)
        return direction, [exp_avg * c.beta2 + grad * c.second_gain]

    def warn_of_format(self, state: str, h: Hyperparameters) -> None:
        if state == "int8" and h.betas[1] > 0.998:  # see docs/lion.md
            warnings.warn(
                f"With beta2={h.betas[1]}, the rounding noise of state='int8' builds up in Lion's momentum: steps go "
                "about 0.94 times as far as with fp32 state. Use Lion's own beta2 of 0.99 (adam_beta2 in the HF "
                "Trainer), or state='bf16'.",
                stacklevel=2,
            )

    def may_be_of(self, group: Mapping[str, Any]) -> bool:
        """bitsandbytes saves Lion as it saves SGD, with an `eps` of 0. SGD's second beta is its small dampening."""
        match dict(group):
            case {"lr": _, "weight_decay": _, "betas": [float() | int() as beta1, float() | int() as beta2], **others}:
                eps = others.get("eps")
                return eps is None or (isinstance(eps, float) and eps == 0 and beta2 >= beta1 and beta2 > 0)
        return False
