"""Named combinations of options, under the signatures that their users already know."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanadam.choices import flag
from leanadam.formats import FORMATS
from leanadam.optimizer import Adam, AdamW, Options
from leanadam.options import StateName


def _fix(options: Options, option: str, value: str, reason: str) -> None:
    """Sets an option that `reason` implies, unless the caller has asked for something else."""
    mutable: Any = options
    asked = str(mutable.get(option, "auto")).strip().lower()
    if asked not in ("auto", value):
        raise ValueError(f"{reason} means {option}='{value}', which conflicts with {option}='{asked}'. Drop one.")
    mutable[option] = value


class _LowBit(Adam):
    """torchao's signature. `block_size` defaults to the format's own, and `weight_decay` to that of the base class."""

    _STATE: ClassVar[StateName]

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        *,
        bf16_stochastic_round: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        _fix(options, "state", self._STATE, type(self).__name__)
        if bf16_stochastic_round is not None:
            mode = "stochastic" if flag("bf16_stochastic_round", bf16_stochastic_round) else "nearest"
            _fix(options, "weights", mode, f"bf16_stochastic_round={bf16_stochastic_round}")
        if options.get("block_size") is None:
            options["block_size"] = FORMATS[self._STATE].block_size(None)
        if weight_decay is None:
            weight_decay = 1e-2 if self._ALWAYS_DECOUPLED else 0.0
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class Adam8bit(_LowBit):
    """`Adam` with `state="int8"`: 2 bytes of state a parameter, in blocks of 256 (after Dettmers et al., 2022)."""

    _STATE = "int8"


class AdamW8bit(_LowBit, AdamW):
    """`AdamW` with `state="int8"`: 2 bytes of state a parameter, in blocks of 256 (after Dettmers et al., 2022)."""

    _STATE = "int8"
