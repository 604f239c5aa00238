"""bitsandbytes' Adam classes. Unlike torch's Adam, they decouple weight decay."""

from __future__ import annotations

from typing import Any

from torch.optim.optimizer import ParamsT

from leanadam_bnb.optim.arguments import in_either_order
from leanadam_bnb.optim.optimizer import Optimizer2State


class _Adam(Optimizer2State):
    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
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


class Adam(_Adam):
    """Adam with the state that `optim_bits` names."""


class Adam8bit(_Adam):
    """Adam with `state="int8"`."""

    _BITS = 8


class Adam32bit(_Adam):
    """Adam with `state="fp32"`."""

    _BITS = 32


class PagedAdam(_Adam):
    """Adam with the state that `optim_bits` names, and `placement="auto"`."""

    _PAGED = True


class PagedAdam8bit(_Adam):
    """Adam with `state="int8"`, and `placement="auto"`."""

    _BITS = 8
    _PAGED = True


class PagedAdam32bit(_Adam):
    """Adam with `state="fp32"`, and `placement="auto"`."""

    _BITS = 32
    _PAGED = True
