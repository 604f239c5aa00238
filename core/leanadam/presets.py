"""Named combinations of options, under the signatures that their users already know."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanadam.formats import FORMATS
from leanadam.optimizer import Adam, AdamW, Optimizer
from leanadam.options.checks import flag, one_of
from leanadam.options.keywords import AdamOptions, AdjustLrName, SharedOptions, StateName
from leanadam.options.table import OPTIONS
from leanadam.rules.muon import NS_COEFFICIENTS
from leanadam.weights import SIXTEEN_BIT

_STATE_OF_DTYPE = {
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "fp32": "fp32",
    "bf16": "bf16",
    "fp16": "fp16",
}


def _fix(options: Any, option: str, value: str, reason: str) -> None:
    """Sets an option that `reason` implies, unless the caller has asked for something else."""
    asked = str(options.get(option) or "auto").strip().lower()
    if asked not in ("auto", value):
        raise ValueError(f"{reason} means {option}='{value}', which conflicts with {option}='{asked}'. Drop one.")
    options[option] = value


class _LowBit(Adam):
    """Gives torchao's signature and a fixed `state` to `Adam`, or to `AdamW` if that is a subclass's second base.

    `block_size` defaults to the format's own, and `weight_decay` to that of `Adam` or `AdamW`.
    """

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
        **options: Unpack[AdamOptions],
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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if group["params"] and group["weight_decay"] and not group["decoupled_weight_decay"]:
            _mention_l2_decay()


@functools.cache
def _mention_l2_decay() -> None:
    """In a log, since a warning would stop a program that means L2 decay and treats warnings as errors."""
    logging.getLogger("leanadam").warning(
        "leanadam.Adam8bit adds weight_decay to the gradient, as torch's Adam does, unless it loads a checkpoint that "
        "decouples it. bitsandbytes' Adam8bit decouples it: for that, use AdamW8bit or leanadam_bnb.optim.Adam8bit."
    )


class AdamW8bit(_LowBit, AdamW):
    """`AdamW` with `state="int8"`: 2 bytes of state a parameter, in blocks of 256 (after Dettmers et al., 2022)."""

    _STATE = "int8"


class Adam4bit(_LowBit):
    """`Adam` with `state="int4"`: 1 byte of state a parameter, in blocks of 128 (after Li et al., 2023)."""

    _STATE = "int4"


class AdamW4bit(_LowBit, AdamW):
    """`AdamW` with `state="int4"`: 1 byte of state a parameter, in blocks of 128 (after Li et al., 2023)."""

    _STATE = "int4"


class AdamFp8(_LowBit):
    """`Adam` with `state="fp8"`: 2 bytes of state a parameter, in blocks of 256. It needs no fp8 hardware."""

    _STATE = "fp8"


class AdamWFp8(_LowBit, AdamW):
    """`AdamW` with `state="fp8"`: 2 bytes of state a parameter, in blocks of 256. It needs no fp8 hardware."""

    _STATE = "fp8"


class _StateByDtype(AdamW):
    """Unless `state` is given, a group whose parameters are all 16-bit gets a narrower format than the default."""

    _narrow_state: StateName | None = None

    def _state_for(self, params: Sequence[Tensor]) -> str:
        if self._narrow_state and params and all(param.dtype in SIXTEEN_BIT for param in params):
            return self._narrow_state
        return super()._state_for(params)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_narrow_state": self._narrow_state}


class AdamWCompressed(_StateByDtype):
    """`AdamW` with state that is compressed without loss: it trains bit for bit as `state="fp32"` or `"bf16"` does.

    `state` is `"lossless"`, or by default `"lossless_bf16"` for a group of 16-bit parameters.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[AdamOptions],
    ) -> None:
        if options.get("state") is None:
            options["state"], self._narrow_state = "lossless", "lossless_bf16"
        one_of("state for AdamWCompressed", options["state"], ("lossless", "lossless_bf16"))
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class AdamWScale(_StateByDtype):
    """AdamW with each tensor's step scaled by the RMS of its weights: the optimizer of FlashT5 and nanoT5.

        size = lr * max(1e-3, rms(p)) * (sqrt(1 - beta2^t) / (1 - beta1^t) if correct_bias else 1)
        p    = (p - size * m / (sqrt(v) + eps)) * (1 - lr * weight_decay)

    Args:
        kahan_sum: `True` is `weights="kahan"`.
        foreach: Ignored: `backend` picks the implementation.
        correct_bias: Another name for `bias_correction`.
        use_state_dtype: `torch.float32`, `bfloat16` or `float16`, for the `state` of that name. With neither this nor
            `state`, a group of 16-bit parameters gets `"bf16"` and any other `"fp32"`.
    """

    _RULE = "rms_scaled"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        kahan_sum: bool = False,
        foreach: bool = False,
        correct_bias: bool = True,
        use_state_dtype: torch.dtype | str | None = None,
        *,
        amsgrad: bool = False,
        bias_correction: bool | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        if flag("kahan_sum", kahan_sum):
            _fix(options, "weights", "kahan", "kahan_sum=True")
        if not flag("correct_bias", correct_bias) and bias_correction:
            raise ValueError("correct_bias=False conflicts with bias_correction=True. Drop one.")
        if use_state_dtype is not None:
            name = one_of("use_state_dtype", str(use_state_dtype).removeprefix("torch."), _STATE_OF_DTYPE)
            _fix(options, "state", _STATE_OF_DTYPE[name], f"use_state_dtype={use_state_dtype}")
        if options.get("state") is None:
            options["state"], self._narrow_state = "fp32", "bf16"
        corrects = correct_bias if bias_correction is None else bias_correction
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, bias_correction=corrects, **options)


class AdamWSwap(AdamW):
    """`AdamW` with `placement="swap"`: state rests in pinned host memory, and visits the device in tiles."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[AdamOptions],
    ) -> None:
        _fix(options, "placement", "swap", "AdamWSwap")
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class CPUAdam(AdamW):
    """`AdamW` with `placement="cpu"`, under fairseq's signature: the host keeps the state and runs the update.

    The idea is ZeRO-Offload's (Ren et al., 2021). `use_fp16_stats=True` is `state="fp16"`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        use_fp16_stats: bool = False,
        *,
        amsgrad: bool = False,
        foreach: bool | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        _fix(options, "placement", "cpu", "CPUAdam")
        if flag("use_fp16_stats", use_fp16_stats):
            _fix(options, "state", "fp16", "use_fp16_stats=True")
        options["state"] = options.get("state") or "fp32"
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, bias_correction=bias_correction, **options)


class AdamWFactored(Optimizer):
    """`AdamW` in half a byte a parameter: a matrix's second moment is one value for each row and one for each column.

    That is Adafactor's idea (Shazeer and Stern, 2018), but the hyperparameters and the schedule stay AdamW's. `state`
    is the momentum's format: `"int4"`, the default, `"int8"`, `"bf16"` or `"fp32"`. A parameter in `state_overrides`,
    or in a group with `rule="adam"`, keeps both moments whole.

    Args:
        factor_embeddings: `False` keeps the second moments of the token embeddings and the head whole, which trains
            better. They are found by their shape: each has more rows than any layer has rows or columns.
    """

    _RULE, _ALWAYS_DECOUPLED = "adam_factored", True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        factor_embeddings: bool = False,
        **options: Unpack[AdamOptions],
    ) -> None:
        options["state"] = options.get("state") or "int4"
        if not options.get("decoupled_weight_decay", True):
            raise ValueError("AdamWFactored always decouples weight decay: use Adam4bit for L2 decay.")
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            factor_embeddings=factor_embeddings,
            **{**options, "decoupled_weight_decay": True},
        )


class Lion(Optimizer):
    """Lion (Chen et al., 2023), which keeps one momentum. It takes the keywords of `Optimizer`.

        p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * grad)
        m = beta2 * m + (1 - beta2) * grad

    Every step has the size `lr`, so use a rate 3 to 10 times below AdamW's, and a weight decay as many times above.
    `state` is `"fp32"`, `"bf16"` or `"int8"`.
    """

    _RULE = "lion"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, weight_decay=weight_decay, **options)


class Lion8bit(Lion):
    """`Lion` with `state="int8"`: 1 byte of state a parameter, in blocks of 256."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        _fix(options, "state", "int8", "Lion8bit")
        super().__init__(params, lr, betas, weight_decay, **options)


class Muon(Optimizer):
    """Muon (Jordan et al., 2024) for matrices, and AdamW for the groups that have `rule="adam"`.

    It takes the arguments of `torch.optim.Muon`, and the keywords of `Optimizer`. See `muon_groups`.

    Args:
        adjust_lr_fn: How the rate depends on a matrix's shape. With `"match_rms_adamw"`, AdamW's `lr` suits Muon too.
        stacked: `True` treats a tensor's last two dimensions as matrices, as in a stack of experts. `False` joins all
            dimensions but the first, as for a convolution. `None` is `False`, but refuses three dimensions.
        transposed: Whether a matrix has a row for each input, which changes only the `"original"` factor on the rate.
        adam_betas: The `betas` of the AdamW groups, which share `lr`, `weight_decay` and `state` unless they name them.
        adam_eps: The `eps` of the AdamW groups.
    """

    _RULE = "muon"
    _OTHER_RULES_KEYS = ("adam_betas", "adam_eps", "adam_block_size", "adam_decoupled_weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = NS_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: AdjustLrName | None = None,
        *,
        stacked: bool | None = None,
        transposed: bool = False,
        adam_betas: tuple[float, float] = (0.9, 0.999),
        adam_eps: float = 1e-8,
        foreach: bool | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        own = {key: value for key, value in locals().items() if key in OPTIONS or key in self._OTHER_RULES_KEYS}
        own["adam_block_size"] = options.get("block_size")
        if own["adam_block_size"] is None:  # the scales then add at most 4% to any row of 200 elements or more
            options["block_size"] = 512
        self._fix_state(options)
        super().__init__(params, **own, **options, adam_decoupled_weight_decay=True)

    def _fix_state(self, options: SharedOptions) -> None:
        """Any `state` will do."""


class Muon8bit(Muon):
    """`Muon` with `state="int8"`: 1 byte of state for each element of a matrix, and 2 in the AdamW groups."""

    def _fix_state(self, options: SharedOptions) -> None:
        _fix(options, "state", "int8", "Muon8bit")
