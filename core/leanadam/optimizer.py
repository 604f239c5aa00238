"""`Adam` and `AdamW`: the `torch.optim.Optimizer` face of the library."""

from __future__ import annotations

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypedDict, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanadam.backends import BackendName
from leanadam.callers import called_by
from leanadam.checkpoint.export import decoded, export_entry, torch_group
from leanadam.checkpoint.load import load
from leanadam.choices import one_of
from leanadam.formats import FORMATS, moment_names
from leanadam.gradients import STEPPERS
from leanadam.memory import MemoryReport, report
from leanadam.options import (
    NOT_PER_GROUP,
    StateName,
    WeightsName,
    refuse_misplaced,
    refuse_unsupported,
    tidy_group,
)
from leanadam.placement import PlacementName, Settings, Traffic
from leanadam.settings import AccumulateName, GradientsName, StepSettings, norm_limit
from leanadam.slots import Member, Slot, members
from leanadam.stored import Stored


class SharedOptions(TypedDict, total=False):
    """The keywords that every subclass hands on to `Adam`, which documents them."""

    maximize: bool
    state: StateName
    weights: WeightsName
    block_size: int | None
    seed: int
    state_overrides: Mapping[Tensor, StateName] | None
    placement: PlacementName
    buffer_bytes: int | None
    mem_fraction_static: float
    state_keys: Sequence[str] | None
    cpu_threads: int | None
    offload_dir: str | os.PathLike[str] | None
    gradients: GradientsName
    accumulate_in: AccumulateName
    max_grad_norm: float | None
    process_group: Any
    backend: BackendName
    fused: bool | None
    capturable: bool
    differentiable: bool


class Options(SharedOptions, total=False):
    """With the two that some presets name themselves. LightningCLI refuses a keyword that it finds twice."""

    bias_correction: bool
    foreach: bool | None


class Adam(torch.optim.Optimizer):
    """Adam with L2 weight decay, and a choice of how its state is stored.

    It takes the arguments of `torch.optim.Adam`, with the same defaults, and these. The first five can differ by
    parameter group, and are saved in checkpoints.

    Args:
        bias_correction: `False` sets both corrections to 1.
        state: The format of the moments. Tensors under 4,096 elements, and vectors under 2**20, keep `"fp32"`.
        weights: How a result goes back into a bf16 or fp16 parameter. `"auto"` is `"exact"` under
            `placement="cpu"`, and `"stochastic"` elsewhere.
        block_size: The elements that share scales, a multiple of 32 up to 2,048. `None` is the format's own.
        seed: Of the random bits for rounding, which never come from torch's generator.
        state_overrides: Another `state` for single parameters, such as embeddings, with no need to regroup.
        placement: Where state rests: on the parameter's `"device"`; on the host, to `"swap"` in for each step or to be
            updated by the `"cpu"`; or on `"disk"`, under `offload_dir`.
        buffer_bytes: The budget for the buffers that offloaded steps pass through. `None` is 256 MiB.
        mem_fraction_static: Caps a swap's budget at this share of the device's free memory.
        state_keys: The moments that a swap takes off the device, by their names in torch. `None` is all.
        cpu_threads: For the native kernel. `None` follows `torch.get_num_threads()`.
        gradients: `"keep"` leaves them in `.grad`. During the backward pass, `"offload"` adds each into a sum on the
            host, and `"release"` updates its parameter, which rules out clipping and accumulation. Both then free it.
        accumulate_in: The dtype of those sums.
        max_grad_norm: Clips the global gradient norm inside the step. A non-finite norm skips the step.
        process_group: The ranks to take that norm over, where each has its own parameters. `None` is those of the
            ZeroRedundancyOptimizer or fairscale OSS that builds this optimizer, if one does.
        backend: What runs the step. This does what `foreach` and `fused` do in torch, and they are ignored.
    """

    _RULE: ClassVar[str] = "adam"
    _ALWAYS_DECOUPLED: ClassVar[bool] = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        state: StateName = "fp32",
        weights: WeightsName = "auto",
        block_size: int | None = None,
        seed: int = 0,
        state_overrides: Mapping[Tensor, StateName] | None = None,
        placement: PlacementName = "device",
        buffer_bytes: int | None = None,
        mem_fraction_static: float = 0.8,
        state_keys: Sequence[str] | None = None,
        cpu_threads: int | None = None,
        offload_dir: str | os.PathLike[str] | None = None,
        gradients: GradientsName = "keep",
        accumulate_in: AccumulateName = "fp32",
        max_grad_norm: float | None = None,
        process_group: Any = None,
        backend: BackendName = "auto",
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        refuse_unsupported(capturable, differentiable)
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay or self._ALWAYS_DECOUPLED,
            "bias_correction": bias_correction,
            "rule": self._RULE,
            "state": state,
            "weights": weights,
            "block_size": block_size,
            "seed": seed,
        }
        tidy_group(defaults)
        where = Settings(placement, buffer_bytes, mem_fraction_static, state_keys, cpu_threads, offload_dir)
        settings = StepSettings(backend, gradients, accumulate_in, max_grad_norm, process_group, where).checked()
        self._stepper = STEPPERS[settings.gradients](settings)
        super().__init__(params, defaults)
        self._stepper.slots.overrides = self._by_position(state_overrides or {})
        self._stepper.begin(self.param_groups, self.state)

    @property
    def grad_norm(self) -> float | None:
        """The global gradient norm, before clipping, that the last step or `clip_grad_norm_` took, if it took one."""
        return self._stepper.grad_norm

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        zero = self._stepper.zero
        group = zero.without_keywords(param_group) if zero else param_group
        names_state = isinstance(group, dict) and "state" in group
        super().add_param_group(group)
        try:
            if not names_state:
                group["state"] = self._state_for(
                    zero.whole_group(len(self.param_groups) - 1) if zero else group["params"]
                )
            refuse_misplaced(group)
            tidy_group(group)
        except ValueError:
            self.param_groups.pop()
            raise
        self._stepper.watch(self.param_groups, self.state)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient, and returns what `closure` returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._stepper.step(self.param_groups, self.state)
        return loss

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Returns the global gradient norm, and has the next step clip to `max_norm`. `.grad` is not written."""
        return torch.tensor(self._stepper.clip_next_step(self.param_groups, norm_limit("max_norm", max_norm)))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._stepper.forget_gradients()
        self._stepper.watch(self.param_groups, self.state)
        super().zero_grad(set_to_none)

    @torch.no_grad()
    def prefetch(self) -> None:
        """A hint to start bringing swapped state to the device, within the budget. Results never depend on it."""
        self._stepper.prefetch(self.state)

    def evict(self) -> None:
        """A hint to free a swap's device buffers, with anything prefetched. Results never depend on it."""
        self._stepper.placement.evict()

    def traffic(self) -> Traffic:
        """What offloading has copied between device and host so far, and how long steps have waited for it."""
        return copy.copy(self._stepper.placement.traffic)

    def memory(self) -> MemoryReport:
        """What the state takes, and where. Before the first step: what it will take."""
        return report(self._stepper, self._states(), members(self.param_groups))

    @torch.no_grad()
    def moments(self, p: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of `(exp_avg, exp_avg_sq)`, decoded to fp32 in `p`'s shape. Zeros before its first step."""
        member = next((member for member in members(self.param_groups) if member.param is p), None)
        if member is None:
            raise ValueError("moments() takes one of this optimizer's parameters, and this tensor is not one.")
        existing = self._stepper.slots.existing([member], self.state)
        if not existing:
            zeros = torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32))
            return zeros, zeros.clone()
        ((_, slot, stored),) = existing
        exp_avg, exp_avg_sq = decoded(stored, p, slot.shard, 2, p.device)
        return exp_avg, exp_avg_sq

    def state_dict(self) -> dict[str, Any]:
        """Plain tensors and primitives, which load with `weights_only=True`. As in torch, tensors are not copied."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        state_dict = self._pack(self._exported(called_by("torch.distributed.checkpoint")))
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            result = post_hook(self, state_dict)
            state_dict = state_dict if result is None else result
        return state_dict

    @torch.no_grad()
    def torch_state_dict(self) -> dict[str, Any]:
        """A state dict for `torch.optim.AdamW` or `Adam`, with the moments decoded into host memory."""
        entries = {}
        for member, slot, stored in self._states():
            names = moment_names(slot.plan.amsgrad)
            moments = decoded(stored, member.param, slot.shard, len(names), torch.device("cpu"))
            step = torch.tensor(float(stored.step), dtype=torch.float32, device="cpu")
            entries[member.param] = {"step": step, **dict(zip(names, moments, strict=True))}
        state_dict = self._pack(entries)
        state_dict["param_groups"] = [torch_group(group) for group in state_dict["param_groups"]]
        return state_dict

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint of leanadam's or of another library's Adam, converting it to this optimizer's formats.

        Hyperparameters and `seed` come from the checkpoint. If it is refused, the optimizer stays as it was.
        """
        state_dict = copy.copy(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            result = pre_hook(self, state_dict)
            state_dict = state_dict if result is None else result
        load(state_dict, self.param_groups, self.state, self._stepper.slots, self._ALWAYS_DECOUPLED)
        self._stepper.watch(self.param_groups, self.state)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        state = defaultdict(dict, self._exported(for_dcp=False))
        return {
            **super().__getstate__(),
            "state": state,
            "_settings": self._stepper.settings,
            "_overrides": self._stepper.slots.overrides,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        keys = {*state.get("defaults", self.__dict__.get("defaults", ()))}
        super().__setstate__(state)
        for key in set(self.defaults) - keys:  # torch adds one, which new groups would inherit
            del self.defaults[key]
        if "_settings" in state:
            settings = self.__dict__.pop("_settings")
            self._stepper = STEPPERS[settings.gradients](settings)
            self._stepper.slots.overrides = self.__dict__.pop("_overrides")
            self._stepper.watch(self.param_groups, self.state)

    def _state_for(self, params: Sequence[Tensor]) -> str:
        """The `state` of a group that names none."""
        return str(self.defaults["state"])

    def _by_position(self, overrides: Mapping[Tensor, StateName]) -> dict[int, str]:
        if not isinstance(overrides, Mapping):
            raise ValueError("Invalid state_overrides: give a dict, such as {model.embedding.weight: 'fp32'}.")
        positions = {id(member.param): member.position for member in members(self.param_groups)}
        if not self._stepper.zero and not all(id(param) in positions for param in overrides):
            raise ValueError("Invalid state_overrides: each key must be one of this optimizer's parameters.")
        states = {id(param): one_of("state in state_overrides", state, FORMATS) for param, state in overrides.items()}
        return {positions[key]: state for key, state in states.items() if key in positions}

    def _states(self) -> list[tuple[Member, Slot, Stored]]:
        return self._stepper.slots.existing(members(self.param_groups), self.state)

    @torch.no_grad()
    def _exported(self, for_dcp: bool) -> dict[Tensor, dict[str, Any]]:
        return {
            member.param: export_entry(stored, member.param, slot.shard, slot.export_step(), for_dcp)
            for member, slot, stored in self._states()
        }

    def _pack(self, entries: dict[Tensor, dict[str, Any]]) -> dict[str, Any]:
        """Numbers the parameters, as torch does."""
        numbers = {member.param: member.position for member in members(self.param_groups)}
        return {
            "state": {numbers[param]: entry for param, entry in entries.items()},
            "param_groups": [
                {key: value for key, value in group.items() if key not in NOT_PER_GROUP}
                | {"params": [numbers[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }


class AdamW(Adam):
    """Adam with decoupled weight decay. It takes the arguments of `torch.optim.AdamW`, and the keywords of `Adam`."""

    _ALWAYS_DECOUPLED = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if not options.get("decoupled_weight_decay", True):
            raise ValueError(f"{type(self).__name__} always decouples weight decay: use Adam for L2 decay.")
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
