"""Muon (Jordan et al., 2024): a matrix moves along its momentum, with all singular values brought near to one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.formats.buffers import Signed
from leanadam.rules.base import Hyperparameters
from leanadam.rules.transform import DIRECTION_DTYPE, Transform, TransformedRule

NS_COEFFICIENTS = (3.4445, -4.7750, 2.0315)

GREATEST_GRADIENT = 2.0**48
"""A greater element counts as zero. It could overflow the matrix's norm, and so stop all its other weights."""

_LEAST_EPS = 1e-30  # a matrix of zeros is divided by it


class MuonScalars(NamedTuple):
    decay: float
    step_size: float
    moves_weights: float
    grad_scale: float
    momentum: float
    gain: float
    momentum_share: float
    grad_share: float


@dataclass(frozen=True)
class NewtonSchulz(Transform):
    """In bf16, as in `torch.optim.Muon`. It also applies the factor by which the rate depends on the shape."""

    ns_coefficients: tuple[float, float, float]
    eps: float
    ns_steps: int
    adjust_lr_fn: str | None
    stacked: bool | None
    transposed: bool

    def unit_of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) < 2:
            raise ValueError(
                "Muon updates only whole matrices. Pass leanadam.muon_groups(model), or put this in a group with "
                "rule='adam'. If an engine has flattened the model, use FSDP2"
            )
        if len(shape) == 3 and self.stacked is None:
            raise ValueError(
                "Muon can't tell a stack of matrices from a convolution. Pass leanadam.muon_groups(model), or give "
                "its group stacked=True or stacked=False"
            )
        return shape[-2:] if self.stacked else shape

    def apply(self, units: Tensor) -> None:
        matrices = units.flatten(2)
        count, rows, columns = matrices.shape
        # A row at a time: one sum over a whole matrix would depend on the number of threads.
        norms = torch.linalg.vector_norm(torch.linalg.vector_norm(matrices, dim=2).float(), dim=1)
        matrices /= norms.clamp(min=max(self.eps, _LEAST_EPS)).to(units.dtype).view(count, 1, 1)
        (a, b, c), short = self.ns_coefficients, min(rows, columns)
        x, following = matrices, torch.empty_like(matrices)
        gram, polynomial = (matrices.new_empty(count, short, short) for _ in range(2))
        for _ in range(self.ns_steps):
            torch.bmm(*((x, x.mT) if rows == short else (x.mT, x)), out=gram)
            if c:
                torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=polynomial)
            else:  # on the CPU, torch 2.13's baddbmm gets an alpha of zero wrong
                torch.mul(gram, b, out=polynomial)
            torch.baddbmm(x, *((polynomial, x) if rows == short else (x, polynomial)), beta=a, out=following)
            x, following = following, x
        torch.mul(x, self._rate_factor(rows, columns), out=matrices)

    def scratch_bytes(self, unit: tuple[int, ...]) -> int:
        short = min(unit[0], math.prod(unit[1:]))
        return (math.prod(unit) + 2 * short**2 + 3 * unit[0]) * DIRECTION_DTYPE.itemsize

    def _rate_factor(self, rows: int, columns: int) -> float:
        if self.adjust_lr_fn == "match_rms_adamw":  # Liu et al., 2025
            return 0.2 * math.sqrt(max(rows, columns))
        outputs, inputs = (columns, rows) if self.transposed else (rows, columns)
        return math.sqrt(max(1, outputs / inputs))


class Muon(TransformedRule):
    name = kernel = "muon"
    keys = (
        *("lr", "weight_decay", "momentum", "nesterov", "maximize"),
        *("ns_coefficients", "eps", "ns_steps", "adjust_lr_fn", "stacked", "transposed"),
    )
    buffers = (Signed(("momentum_buffer",)),)
    ScalarRow = MuonScalars

    def momentum(self, h: Hyperparameters) -> tuple[str, float]:
        return "momentum", h.momentum

    def scalars(self, h: Hyperparameters, step: int, clip: float) -> MuonScalars:
        return MuonScalars(
            decay=1 - h.lr * h.weight_decay,
            step_size=h.lr,
            moves_weights=h.lr != 0,
            grad_scale=-clip if h.maximize else clip,
            momentum=h.momentum,
            gain=1 - h.momentum,
            momentum_share=h.momentum if h.nesterov else 1.0,
            grad_share=1 - h.momentum if h.nesterov else 0.0,
        )

    def update(
        self, weights: Tensor, grad: Tensor, moments: Sequence[Tensor], c: MuonScalars
    ) -> tuple[Tensor, list[Tensor]]:
        grad = grad * c.grad_scale
        usable = torch.where(grad.abs() <= GREATEST_GRADIENT, grad, 0)
        momentum = moments[0] * c.momentum + usable * c.gain
        # The last term is NaN where the gradient is not finite, so that the weight shows it, as under Adam.
        return momentum * c.momentum_share + usable * c.grad_share + grad * 0, [momentum]

    def transform(self, h: Hyperparameters) -> NewtonSchulz:
        return NewtonSchulz(h.ns_coefficients, h.eps, h.ns_steps, h.adjust_lr_fn, h.stacked, h.transposed)

    def may_be_of(self, group: Mapping[str, Any]) -> bool:
        return all(key in group for key in ("lr", "momentum", "nesterov", "ns_coefficients", "ns_steps"))
