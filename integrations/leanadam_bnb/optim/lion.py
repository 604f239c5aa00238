"""bitsandbytes' Lion classes. Those that name their bits have no `optim_bits` among their positions."""

from __future__ import annotations

from typing import Any

from torch.optim.optimizer import ParamsT

from leanadam_bnb.optim.arguments import in_either_order
from leanadam_bnb.optim.optimizer import Optimizer1State


class Lion(Optimizer1State):
    """Lion with the state that `optim_bits` names."""

    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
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


class _FixedLion(Optimizer1State):
    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        args: Any = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(locals())


class Lion8bit(_FixedLion):
    """Lion with `state="int8"`."""

    _BITS = 8


class Lion32bit(_FixedLion):
    """Lion with `state="fp32"`."""

    _BITS = 32


class PagedLion(Optimizer1State):
    """Lion with the state that `optim_bits` names, and `placement="auto"`."""

    _PAGED = True

    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        *,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(locals())


class _PagedFixedLion(Optimizer1State):
    _PAGED = True

    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        args: Any = None,
        min_8bit_size: int = 4096,
        *,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(locals())


class PagedLion8bit(_PagedFixedLion):
    """Lion with `state="int8"`, and `placement="auto"`."""

    _BITS = 8


class PagedLion32bit(_PagedFixedLion):
    """Lion with `state="fp32"`, and `placement="auto"`."""

    _BITS = 32
