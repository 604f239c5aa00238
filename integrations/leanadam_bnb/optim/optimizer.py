"""The bases of the classes, under the names that bitsandbytes gives them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

import leanadam
from leanadam_bnb.optim import arguments
from leanadam_bnb.optim.overrides import HYPERPARAMETERS, Config, GlobalOptimManager, overrides_of, registered, split

__all__ = ["GlobalOptimManager", "Optimizer1State", "Optimizer2State", "Optimizer8bit"]


class Optimizer8bit(leanadam.Optimizer):
    """The base of every class here, of 8 bits or 32. They all take the keywords of `leanadam.Optimizer` too.

    Args:
        optim_bits: 8 is `state="int8"` and 32 is `"fp32"`. A group can have its own. `state` takes the place of the
            optimizer's, and of any 8 in a group or an override.
        min_8bit_size: Tensors with fewer elements keep fp32 state. A group can have its own.
        args: An object whose attributes take the place of the arguments with their names.
        is_paged: `True` is `placement="auto"`, unless `placement` is given.
    """

    optimizer_name: ClassVar[str]
    _BITS: ClassVar[int | None] = None
    _PAGED: ClassVar[bool] = False

    def __init__(self, given: Mapping[str, Any]) -> None:
        """`given` is the `locals()` of a subclass's constructor."""
        options = {key: given[key] for key in given.keys() - {"self", "options", "__class__"}} | given["options"]
        arguments.check(options)
        default = 32 if "optim_bits" in given else None  # even in the signatures of the 8-bit classes
        if self._BITS and options.get("optim_bits") not in (self._BITS, default):
            raise ValueError(
                f"{type(self).__name__} has {self._BITS}-bit state: drop optim_bits, or use another class."
            )
        own = {key: options.pop(key, value) for key, value in arguments.ARGS.items()}
        own["optim_bits"], args = self._BITS or own["optim_bits"], options.pop("args")
        self.args = SimpleNamespace(**{key: getattr(args, key, value) for key, value in own.items()})
        arguments.check(vars(self.args))
        self.is_paged = bool(options.pop("is_paged", False) or self._PAGED)
        self._narrow_state = options.get("state") or "int8"
        self._steps_early = str(options.get("gradients")).strip().lower() == "release"
        self._carried: dict[Tensor, Config] = {}
        """The overrides that came with a pickle or a copy, whose parameters no manager knows."""

        options["state"] = options.get("state") or self._state_of(self.args.optim_bits)
        options["placement"] = options.get("placement") or ("auto" if self.is_paged else "device")
        options.pop("amsgrad", None)
        if isinstance(betas := options["betas"], str):  # as fairseq passes them
            options["betas"] = [float(beta) for beta in betas.strip("()[] ").split(",")]
        super().__init__(**{"announce": True} | options)

    @property
    def mng(self) -> GlobalOptimManager:
        return GlobalOptimManager.get_instance()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            arguments.check(param_group)
            if "optim_bits" in param_group:
                param_group.setdefault("state", self._state_of(param_group["optim_bits"]))
        super().add_param_group(param_group)

    def choose_state(self, param: Tensor, group: dict[str, Any]) -> Any:
        own = self._overrides(param)
        if param.numel() < own.get("min_8bit_size", group.get("min_8bit_size", self.args.min_8bit_size)):
            return "fp32"
        if "optim_bits" in own:
            return self._state_of(own["optim_bits"])
        # In the formats that bitsandbytes lacks, biases and norms keep fp32 state by leanadam's own rule.
        return "int8" if group["state"] == "int8" else None

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step_with_overrides()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """Loads a checkpoint of bitsandbytes' or leanadam's. Without `move_to_device`, it waits on the host."""
        if not move_to_device:
            self.offload_states()
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        params = (param for group in self.param_groups for param in group["params"])
        own = {key: getattr(self, key) for key in ("args", "is_paged", "_narrow_state", "_steps_early")}
        carried = {param: config for param in params if (config := self._overrides(param))}
        return {**super().__getstate__(), **own, "_carried": carried}

    @_disable_dynamo  # which would compile the search for overrides again for each parameter
    def _step_with_overrides(self) -> None:
        stepped = self
        if any(HYPERPARAMETERS & config.keys() for config in (*registered(), *self._carried.values())):
            # Schedulers and checkpoints go on seeing the user's groups. Only this twin, with the same state, has more.
            stepped = object.__new__(type(self))
            groups = [part for group in self.param_groups for part in split(group, self._overrides)]
            vars(stepped).update(vars(self), param_groups=groups)
        leanadam.Optimizer.step(stepped)  # torch may have wrapped `super().step`, which would run the hooks again

    def _state_of(self, optim_bits: int) -> str:
        return self._narrow_state if optim_bits == 8 else "fp32"

    def _overrides(self, param: Tensor) -> Config:
        config = self._carried.get(param, {}) | overrides_of(param, self.param_groups)
        arguments.check(config)
        if self._steps_early and (found := sorted(HYPERPARAMETERS & config.keys())):
            raise ValueError(
                f"gradients='release' can't follow GlobalOptimManager's override of {found[0]}: give the parameter a "
                "group of its own."
            )
        return config


class Optimizer2State(Optimizer8bit, leanadam.AdamW):
    """The base of the Adam and AdamW classes. bitsandbytes decouples the weight decay of both."""

    optimizer_name = "adam"


class Optimizer1State(Optimizer8bit, leanadam.Lion):
    """The base of the Lion classes."""

    optimizer_name = "lion"
