"""bitsandbytes' AdamW classes."""

from __future__ import annotations

from typing import Any

from torch.optim.optimizer import ParamsT

from leanadam_bnb.optim.arguments import in_either_order
from leanadam_bnb.optim.optimizer import Optimizer2State


class _AdamW(Optimizer2State):
    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(locals())


class AdamW(_AdamW):
    """AdamW with the state that `optim_bits` names."""


class AdamW8bit(_AdamW):
    """AdamW with `state="int8"`."""

    _BITS = 8


class AdamW32bit(_AdamW):
    """AdamW with `state="fp32"`."""

    _BITS = 32


class _PagedAdamW(Optimizer2State):
    _PAGED = True

    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        *,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(locals())


class PagedAdamW(_PagedAdamW):
    """AdamW with the state that `optim_bits` names, and `placement="auto"`."""


class PagedAdamW8bit(_PagedAdamW):
    """AdamW with `state="int8"`, and `placement="auto"`."""

    _BITS = 8


class PagedAdamW32bit(_PagedAdamW):
    """AdamW with `state="fp32"`, and `placement="auto"`."""

    _BITS = 32
