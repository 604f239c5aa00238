"""The one place that reads the call stack.

Some engines need an optimizer to behave differently, and give it no argument or value to tell by. Programs that use
them as they are would get wrong results in silence. Each function names the explicit way to the same end.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor


def is_for_distributed_checkpoint() -> bool:
    """It needs the same shapes from every run, as does FSDP1's gathering. The keyword is `state_dict(spread=True)`."""
    return any(frames_of("torch.distributed.checkpoint", "torch.distributed.fsdp"))


def is_for_gathering() -> bool:
    """Whether FSDP1's shards are about to be joined. `dcp.save` would take them for copies, and keep only one.

    The keyword for the layout that can be joined is `state_dict(spread=True)`.
    """
    return any(frames_of("torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp"))


def is_for_moving_to_the_device() -> bool:
    """accelerate's `prepare` uploads a state dict and loads it back. The keyword is its `device_placement=False`."""
    return any(frame.f_code.co_name == "__init__" for frame in frames_of("accelerate.optimizer"))


def is_listed_for_distributed_checkpoint() -> bool:
    """Whether it is what iterates over a live entry. From its flattened form, it restores only the keys listed there.

    The other forms, which are what `flatten_optimizer_state_dict=False` gives, don't depend on this.
    """
    return sys._getframe(2).f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"


def load_being_planned() -> tuple[Any, Any]:
    """The state dict that `dcp.load` is about to fill, and the folder's metadata. Otherwise both are `None`.

    It shows an optimizer nothing of what it loads. `load_state_dict` takes the file that `dcp_to_torch` makes.
    """
    for frame in frames_of("torch.distributed.checkpoint"):
        if frame.f_code.co_name == "set_up_planner":
            return frame.f_locals.get("state_dict"), frame.f_locals.get("metadata")
    return None, None


def whole_being_loaded(optimizer: torch.optim.Optimizer) -> tuple[Mapping[str, Any], bool] | None:
    """The full state dict for which `set_optimizer_state_dict` wants a template, and whether only rank 0 has it.

    The other ranks would keep their zeros for each key that the template lacks. `load_state_dict` takes it directly.
    """
    for frame in frames_of("torch.distributed.checkpoint.state_dict"):
        if frame.f_code.co_name == "_load_optim_state_dict":
            known = frame.f_locals
            if getattr(known.get("optim"), "param_groups", None) is optimizer.param_groups:
                return known["optim_state_dict"], known["info"].broadcast_from_rank0
    return None


def is_read_for_a_replacement() -> bool:
    """Whether accelerate is what reads an optimizer's `defaults`, to build another and never use this one again.

    It leaves no other trace. This only refuses, and the keyword is DeepSpeed's `"zero_force_ds_cpu_optimizer": false`.
    """
    return sys._getframe(2).f_globals.get("__name__") == "accelerate.utils.deepspeed"


class ZeroWrapper:
    """torch's ZeroRedundancyOptimizer or fairscale's OSS, which builds an optimizer for each rank's parameters.

    Unaware of the other ranks, that optimizer would clip by one rank's norm. The keyword is `process_group`.
    """

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = weakref.proxy(wrapper)
        self._positions: dict[int, int] = {}
        self.process_group: Any = vars(wrapper).get("process_group") or wrapper.group

    @classmethod
    def among_callers(cls) -> ZeroWrapper | None:
        for frame in frames_of("torch.distributed.optim.zero_redundancy_optimizer", "fairscale.optim.oss"):
            if isinstance(wrapper := frame.f_locals.get("self"), torch.optim.Optimizer):
                return cls(wrapper)
        return None

    def before_load(self, hook: Callable[[torch.optim.Optimizer, dict[str, Any]], dict[str, Any] | None]) -> None:
        self._wrapper.register_load_state_dict_pre_hook(hook)

    def without_keywords(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A group without the constructor's keywords, which the wrapper copies into every group."""
        copied = self._wrapper.defaults
        return {key: value for key, value in group.items() if key not in copied or copied[key] is not value}

    def whole_group(self, number: int) -> list[Tensor]:
        return list(self._wrapper.param_groups[number]["params"])

    def position(self, param: Tensor) -> int:
        """Among the parameters of all ranks."""
        if id(param) not in self._positions:
            params = (each for group in self._wrapper.param_groups for each in group["params"])
            self._positions = {id(each): position for position, each in enumerate(params)}
        return self._positions[id(param)]


def frames_of(*packages: str) -> Iterator[FrameType]:
    """The calls under way in these modules or packages, the innermost first."""
    prefixes = tuple(f"{package}." for package in packages)
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
            yield frame
        frame = frame.f_back
