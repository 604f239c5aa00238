"""The classes of `torchao.optim`, with its signatures, defaults and maths, and the options of `leanadam run`."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import leanadam
from leanadam_run.stand_in import StandIn, report_on, say_left_alone, taken_over


class _Base(StandIn, leanadam.Adam):
    """With no `state`, a group's moments are bf16 if its parameters are, as in torchao, and otherwise fp32."""

    _has_tensor_rates = True

    def __init__(self, params: ParamsT, bf16_stochastic_round: bool | None = False, **options: Any) -> None:
        if options.get("weights", "auto") == "auto":
            options["weights"] = "stochastic" if bf16_stochastic_round else "nearest"
        keywords = taken_over(options)
        self._follows_dtype = keywords.get("state") is None
        keywords["state"] = keywords.get("state") or "fp32"
        super().__init__(params, **keywords)
        report_on(self, options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        follows_dtype = self._follows_dtype and "state" not in param_group
        super().add_param_group(param_group)
        if follows_dtype and {param.dtype for param in param_group["params"]} == {torch.bfloat16}:
            param_group["state"] = "bf16"
        self._keep_tensor_rate(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            self._keep_tensor_rate(group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {key: getattr(self, key) for key in ("_follows_dtype", "_has_tensor_rates")}

    def _keep_tensor_rate(self, group: dict[str, Any]) -> None:
        """torchao tells its users to set the rate by `group["lr"].fill_(rate)`."""
        if self._has_tensor_rates and not isinstance(group["lr"], Tensor):
            group["lr"] = torch.tensor(group["lr"], dtype=torch.float32)


class _Adam(_Base):
    _state: ClassVar[str | None]

    def __init_subclass__(cls, **keywords: Any) -> None:
        """The classes differ only in their format and their decay, and in the defaults that go with those."""
        super().__init_subclass__(**keywords)
        if cls.__module__ != __name__:
            return
        state, is_adamw = cls._state, issubclass(cls, leanadam.AdamW)
        usual_decay, usual_block = 1e-2 if is_adamw else 0, 128 if state == "int4" else 256

        def construct(
            self: _Adam,
            params: ParamsT,
            lr: float | Tensor = 1e-3,
            betas: tuple[float, float] = (0.9, 0.999),
            eps: float = 1e-8,
            weight_decay: float = usual_decay,
            amsgrad: bool = False,
            *,
            block_size: int = usual_block,
            bf16_stochastic_round: bool = False,
            **options: Any,
        ) -> None:
            options |= {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
            # `None` is the format's own size, also where the command line has changed the format.
            own = {"state": state, "block_size": None if block_size == usual_block else block_size}
            _Base.__init__(self, params, bf16_stochastic_round, **own | options)

        cls.__init__ = construct  # type: ignore[assignment,method-assign]


class Adam8bit(_Adam):
    _state = "int8"


class Adam4bit(_Adam):
    _state = "int4"


class AdamFp8(_Adam):
    _state = "fp8"


class AdamW8bit(_Adam, leanadam.AdamW):
    _state = "int8"


class AdamW4bit(_Adam, leanadam.AdamW):
    _state = "int4"


class AdamWFp8(_Adam, leanadam.AdamW):
    _state = "fp8"


class _AdamW(_Adam, leanadam.AdamW):
    _state = None


_ADAMS = (Adam8bit, Adam4bit, AdamFp8, AdamW8bit, AdamW4bit, AdamWFp8, _AdamW)
_OFFLOADABLE = (torch.optim.Adam, torch.optim.AdamW, *_ADAMS)


class CPUOffloadOptimizer(_Base):
    """`placement="cpu"`, around torch's or torchao's Adam and AdamW. Around any other class it is torchao's own."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        inner = arguments[1] if arguments[1:] else keywords.get("optimizer_class", torch.optim.AdamW)
        if cls is not CPUOffloadOptimizer or inner in _OFFLOADABLE:
            return super().__new__(cls)
        say_left_alone(f"CPUOffloadOptimizer around {getattr(inner, '__name__', inner)}", "torchao")
        return cls._stock(*arguments, **keywords)

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: Any = torch.optim.AdamW,
        *,
        offload_gradients: bool = False,
        minimal_size: int = 4096,
        **kwargs: Any,
    ) -> None:
        if optimizer_class not in _OFFLOADABLE:
            raise ValueError(
                f"leanadam can't stand in for {type(self).__name__} around {optimizer_class}: use torchao's "
                "CPUOffloadOptimizer itself, and not a subclass, or start the script without `leanadam run`."
            )
        self._has_tensor_rates = optimizer_class in _ADAMS
        is_adamw = issubclass(optimizer_class, torch.optim.AdamW | leanadam.AdamW)
        options: dict[str, Any] = {
            "state": getattr(optimizer_class, "_state", None),
            "weight_decay": 1e-2 if is_adamw else 0,
            "decoupled_weight_decay": is_adamw,
            "placement": "cpu",
            "gradients": "offload" if offload_gradients else "keep",
        }
        super().__init__(_in_torchaos_groups(params, minimal_size), **options | kwargs)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(_joined(state_dict) if "offloaded" in state_dict else state_dict)


def _in_torchaos_groups(params: ParamsT, minimal_size: int) -> list[dict[str, Any]]:
    """The small parameters of each group, and then each large one alone, as its schedulers' checkpoints expect."""
    given: list[Any] = list(params)
    small, large = [], []
    for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
        trained = [param for param in group["params"] if param.requires_grad]
        large += [group | {"params": [param]} for param in trained if param.numel() >= minimal_size]
        if kept := [param for param in trained if param.numel() < minimal_size]:
            small.append(group | {"params": kept})
    return small + large


def _joined(saved: dict[str, Any]) -> dict[str, Any]:
    """One state dict from torchao's: one for the small parameters, and one for each large one."""
    state: dict[int, Any] = {}
    groups, first = [], 0
    for part in filter(None, [saved.get("on-device"), *saved["offloaded"]]):
        state |= {first + index: entry for index, entry in part["state"].items()}
        groups += [group | {"params": [first + index for index in group["params"]]} for group in part["param_groups"]]
        first += sum(len(group["params"]) for group in part["param_groups"])
    return {"state": state, "param_groups": groups}


STAND_INS = {cls.__name__: cls for cls in (*_ADAMS, CPUOffloadOptimizer)}
