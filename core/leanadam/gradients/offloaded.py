"""The keeper of a gradient that rests on the host. Scaling it only changes a factor, which the step applies."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leanadam.gradients.passes import Passes, current_pass, is_in_backward
from leanadam.gradients.stand_in import Factor, Taken
from leanadam.placement.sums import Sum, Sums
from leanadam.tensors.subclasses import plain


class Offloaded(Taken):
    """Its values are `factor` times those of its sum. It goes on working when its optimizer is gone."""

    factor: Factor
    factor_before_clipping: Factor | None
    _values: Tensor | None

    def __init__(self, grad: Tensor, own: Sum, sums: Sums, passes: Passes) -> None:
        super().__init__(grad)
        self.sum, self.sums, self._passes = own, sums, passes
        self._last_pass: int | None = None
        self.zero()

    @property
    def values(self) -> Tensor:
        """The sum's. It is another tensor after each change, which is how a norm that was taken is seen to be stale."""
        if self._values is None:
            self._values = (self.sum.edit() if self.sum.is_empty else self.sum.values).view(self.shape)
        return self._values

    def fetch(self, device: torch.device) -> Tensor:
        if self.sum.is_empty:
            self.sum.edit()
        values = self.sum.read().to(device)
        if self.is_scaled:
            factor = self.factor.to(device) if isinstance(self.factor, Tensor) else self.factor
            values = values.to(self._wide) * factor
        return values.to(self.dtype)

    def replace(self, values: Tensor) -> None:
        self.zero()
        self.sum.add(values.to(self.device))
        self.sums.finish()

    def norm(self, order: float) -> Tensor:
        if self.sum.is_empty:
            self.sum.edit()
        if order == 2:
            norm = self.sums.squares([self.sum])[0, 0].sqrt()
        else:
            values = self.sum.read()
            norm = torch.linalg.vector_norm(values, order, dtype=torch.promote_types(values.dtype, self.dtype))
        if not self.is_scaled:
            return norm
        norm = norm.to(self._wide).to(self.device)
        size = self.factor.abs() if isinstance(self.factor, Tensor) else abs(self.factor)
        return norm * (size != 0 if order == 0 else size)

    def scale(self, factor: Factor, may_clip: bool) -> None:
        if may_clip:
            self.factor_before_clipping = self.factor
        self.factor = self.factor * (factor.reshape(()).to(self._wide) if isinstance(factor, Tensor) else factor)
        self._values = None

    def add(self, grad: Tensor) -> None:
        if self.is_spent:
            self.zero()
        self.sum.add(plain(grad), self.factor)
        self._start_over()
        # The copy may go on until the backward pass ends, if `grad` is autograd's: it adds once in a pass, and before
        # any hook. Anybody else may write to the tensor as soon as this returns.
        is_autograds, self._last_pass = is_in_backward() and self._last_pass != current_pass(), current_pass()
        if is_autograds:
            self._passes.begin(self.sums.finish)
        else:
            self.sums.finish()

    def zero(self) -> None:
        self.sum.clear()
        self._start_over()

    @classmethod
    def are_finite(cls, keepers: Sequence[Offloaded]) -> bool:
        """Squares can overflow where values don't, so one that isn't finite has its values looked at."""
        keepers = [keeper for keeper in keepers if not keeper.sum.is_empty]
        norms = (
            torch.stack([keeper.norm(2).float().to(keeper.device) for keeper in keepers]).tolist() if keepers else []
        )
        suspects = (keeper for keeper, norm in zip(keepers, norms, strict=True) if not math.isfinite(norm))
        return all(math.isfinite(keeper.norm(math.inf)) for keeper in suspects)

    def evict(self) -> None:
        self.factor = float(self.factor)
        if self.factor_before_clipping is not None:
            self.factor_before_clipping = float(self.factor_before_clipping)

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.factor, Tensor) or self.factor != 1

    @property
    def _wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def _start_over(self) -> None:
        self.factor, self.factor_before_clipping, self.is_spent, self._values = 1.0, None, False, None
