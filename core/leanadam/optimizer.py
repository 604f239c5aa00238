"""`Optimizer`, the `torch.optim.Optimizer` face of the library, and `Adam` and `AdamW`."""

from __future__ import annotations

import copy
import functools
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanadam.checkpoint.engines import state_dict_for_caller
from leanadam.checkpoint.entries import read_if_saved
from leanadam.checkpoint.export import decoded, export_state, pack, torch_entries, torch_group
from leanadam.checkpoint.load import load
from leanadam.checkpoint.zero import load_own_part
from leanadam.health import HealthReport, health_report
from leanadam.options.checks import naming_our_keywords
from leanadam.options.groups import (
    GROUP_KEYS,
    Groups,
    Member,
    completed,
    members,
    read_group,
    refuse_misplaced,
    refuse_muon_for_adam,
    refuse_shapes,
    rule_of,
    tidy_group,
)
from leanadam.options.keywords import (
    AccumulateName,
    AdamOptions,
    BackendName,
    GradientsName,
    PlacementName,
    StateName,
    WeightsName,
)
from leanadam.options.settings import read_settings
from leanadam.options.table import OPTIONS, norm_limit
from leanadam.placement import Traffic
from leanadam.rules import RULES
from leanadam.state.callers import ZeroWrapper, is_read_for_a_replacement
from leanadam.state.entry import ParamState
from leanadam.step.memory import MemoryReport, report
from leanadam.step.signals import signals_deferred
from leanadam.step.stepper import Stepper


class Optimizer(torch.optim.Optimizer):
    """The base class of leanadam's optimizers. Build one of its subclasses, such as `AdamW8bit`.

    Every optimizer takes its rule's hyperparameters and the keywords below. `state`, `weights`, `block_size` and `seed`
    can differ between parameter groups, and are saved in checkpoints.

    Args:
        state: The format of the moments. Tensors under 4,096 elements, and vectors under `2**20`, keep `"fp32"`.
        weights: How a result goes back into a bf16 or fp16 parameter. `"auto"` is `"exact"` under
            `placement="cpu"`, and `"stochastic"` elsewhere.
        block_size: How many elements share scales: a multiple of 32 up to 2,048. `None` is the format's default.
        seed: The seed of the random bits for rounding, which never come from torch's generator.
        state_overrides: Another `state` for some parameters, such as embeddings, with no need to regroup. A key is a
            parameter or, if `params` has names, a name or a pattern, such as `"embed_tokens"` or `"layers.*.mlp"`.
        placement: Where the state rests. `"device"` keeps it beside the parameter. `"swap"` keeps it on the host and
            brings it in for each step, and `"auto"` swaps only what doesn't fit. `"cpu"` keeps and updates it on the
            host, and `"disk"` in a file.
        offload_dir: The folder for `placement="disk"`.
        buffer_bytes: The budget for the buffers that offloaded state and gradients pass through. `None` is 256 MiB.
        resident_bytes: How much state a swap leaves on each device.
        mem_fraction_static: Caps a swap's budget, and what `"auto"` keeps, at this share of the device's free memory.
        state_keys: The moments that a swap takes off the device, by their names in torch. `None` is all.
        cpu_threads: The threads of the CPU kernel. `None` follows `torch.get_num_threads()`.
        gradients: `"keep"` leaves gradients in `.grad`. During the backward pass, `"offload"` adds each into a sum on
            the host, and `"release"` updates its parameter, which rules out clipping and accumulation. Both then free
            the gradient, and leave a stand-in that holds no device memory.
        accumulate_in: The dtype of the sums of offloaded gradients.
        max_grad_norm: Clips the global gradient norm inside the step. A non-finite norm skips the step.
        process_group: The ranks to take the gradient norm over, if each has its own parameters. It is found
            automatically under `ZeroRedundancyOptimizer` and fairscale's `OSS`.
        capturable: Lets a CUDA graph capture the step. The state must have a fixed size, and rest on one GPU.
        backend: What runs the step. It replaces torch's `foreach` and `fused`, which are ignored.
        monitor: Follows a small sample in fp32, so that `health()` can say what the format and the rounding cost.
        announce: Logs one line at the first step, on rank 0, that says what runs and how much memory it saves.
    """

    _RULE: ClassVar[str]
    _ALWAYS_DECOUPLED: ClassVar[bool] = False
    _OTHER_RULES_KEYS: ClassVar[tuple[str, ...]] = ()
    """Defaults for the groups that have another rule, each named by that rule and its key, as in `adam_eps`."""
    _patterns: Mapping[str, str] = {}
    """The names and patterns in `state_overrides`, for groups that are added later."""

    @naming_our_keywords
    def __init__(self, params: ParamsT, **options: Any) -> None:
        if not hasattr(self, "_RULE"):
            raise TypeError("leanadam.Optimizer is the base of the optimizers: build one of those, such as AdamW8bit.")
        group_keys = (*RULES[self._RULE].keys, *GROUP_KEYS)
        others = {key: OPTIONS[key.partition("_")[2]].checked(options.pop(key)) for key in self._OTHER_RULES_KEYS}
        for key in options:
            if key == "rule" or not (key in group_keys or (key in OPTIONS and OPTIONS[key].scope == "optimizer")):
                raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument '{key}'")
        defaults = {key: options.get(key, OPTIONS[key].default) for key in group_keys} | {"rule": self._RULE}
        tidy_group(defaults)
        defaults |= others
        self._build_stepper(options, ZeroWrapper.among_callers())
        super().__init__(params, defaults)
        self.state = defaultdict(ParamState)
        overrides = OPTIONS["state_overrides"].checked(options.get("state_overrides")) or {}
        self._stepper.table.override(overrides, self.param_groups)
        self._patterns = {key: state for key, state in overrides.items() if isinstance(key, str)}
        self._stepper.begin(self)
        if self._stepper.zero:
            self._stepper.zero.before_load(functools.partial(load_own_part, self))

    @property
    def defaults(self) -> dict[str, Any]:
        if is_read_for_a_replacement():
            raise RuntimeError(
                "accelerate would replace leanadam's optimizer with DeepSpeedCPUAdam, which has fp32 state and L2 "
                'decay. Set "zero_force_ds_cpu_optimizer": false in the DeepSpeed config, which is '
                "accelerator.state.deepspeed_plugin.deepspeed_config if there is no file."
            )
        if "defaults" not in self.__dict__:  # as in Lightning's wrapper, which then asks the optimizer that it wraps
            raise AttributeError("defaults")
        return self.__dict__["defaults"]  # type: ignore[no-any-return]

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self.__dict__["defaults"] = defaults

    @property
    def grad_norm(self) -> float | None:
        """The global gradient norm before clipping, from the last step or `clip_grad_norm_`.

        It is `None` if the step computed no norm. Reading it waits for the GPU.
        """
        return self._stepper.read_norm()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A GradScaler asks before each step that it takes or skips, and gives no other sign of a skipped one."""
        self._stepper.expect_scaled_step(self.param_groups)
        return False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        zero = self._stepper.zero
        group = zero.without_keywords(param_group) if zero else param_group
        named = set(group) if isinstance(group, dict) else set()
        super().add_param_group(group)
        for key in {
            *RULES[self._RULE].keys,
            *GROUP_KEYS,
            *self._OTHER_RULES_KEYS,
        } - named:  # the group may have another rule
            del group[key]
        try:
            if "state" not in named:
                group["state"] = self._state_for(
                    zero.whole_group(len(self.param_groups) - 1) if zero else group["params"]
                )
            refuse_misplaced(group)
            tidy_group(completed(group, self.defaults))
            refuse_muon_for_adam(group, named)
            refuse_shapes(group)
            if self._patterns:
                first = sum(len(each["params"]) for each in self.param_groups[:-1])
                self._stepper.table.override(self._patterns, self.param_groups, first)
        except ValueError:
            self.param_groups.pop()
            raise
        self._stepper.table.find_embeddings(self.param_groups)
        self._stepper.add_group(self, len(self.param_groups) - 1)

    def choose_state(self, param: Tensor, group: dict[str, Any]) -> StateName | None:
        """Override this to choose the format of `param`, however small it is. Return `None` for that of `group`.

        It is called when state is allocated, loaded or forecast, for each parameter that is not in `state_overrides`.
        """
        return None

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
            self._stepper.step(self)
        return loss

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Makes the next step clip the gradients to `max_norm`, and returns their global norm.

        `.grad` is not changed. The norm is a tensor on the gradients' GPU, or else on the CPU.
        """
        return self._stepper.clip_next_step(self, norm_limit("max_norm", max_norm))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._stepper.skips.expect_step(None)
        self._stepper.clipping.forget()
        self._stepper.gradients.forget()
        self._stepper.gradients.watch()
        super().zero_grad(set_to_none)
        self._stepper.review(self, after_backward=False)

    @torch.no_grad()
    def prefetch(self) -> None:
        """Starts copying swapped state to the device, within `buffer_bytes`. This hint changes no result."""
        self._stepper.placement.prefetch()

    def evict(self) -> None:
        """Frees a swap's device buffers, and anything prefetched, until the next step. This hint changes no result."""
        self._stepper.placement.evict()

    def offload_states(self) -> None:
        """Frees all that the optimizer holds on the device, until `reload_states()` or the next step."""
        self._stepper.offload_states(self)

    def reload_states(self) -> None:
        """Undoes `offload_states()`. The next step does so anyway."""
        self._stepper.reload_states(self)

    def traffic(self) -> Traffic:
        """Returns the running totals of offloading: `to_device_bytes`, `to_host_bytes` and `waited_seconds`."""
        return copy.copy(self._stepper.placement.traffic)

    @torch.no_grad()
    def memory(self) -> MemoryReport:
        """Returns a printable report of the state's size and place. Before the first step it is a forecast."""
        return report(self._stepper, self._groups(), self.state)

    @torch.no_grad()
    def health(self) -> HealthReport:
        """Returns a printable report of skipped steps, non-finite weights and the monitor's figures, with advice.

        It reads every weight and waits for the device, but never for another rank.
        """
        stepper = self._stepper
        return health_report(self.param_groups, self.state, stepper.table, stepper.count_skips(), stepper.monitor)

    @torch.no_grad()
    def moments(self, p: Tensor) -> tuple[Tensor, ...]:
        """Returns fp32 copies of `p`'s moments, in its shape: for Adam, `(exp_avg, exp_avg_sq)`.

        They are zeros before the parameter's first step.
        """
        member = self._member(p, "moments")
        source = self._stepper.table.read(member, self.state.get(p))
        return tuple(decoded(source, rule_of(member.group).buffers[0].names, p, p.device).values())

    @torch.no_grad()
    @signals_deferred()
    def set_moments(self, p: Tensor, *moments: Tensor, step: int | None = None) -> None:
        """Encodes copies of `moments`, in the order that `moments()` gives them, as `p`'s state.

        `step` sets the parameter's step count. `None` keeps the count.
        """
        member = self._member(p, "set_moments")
        if len(moments) != len(names := rule_of(member.group).buffers[0].names):
            raise ValueError(f"set_moments() takes the parameter and then {', '.join(names)}, and got {len(moments)}.")
        self._stepper.table.assign(
            member, read_group(member.group), dict(zip(names, moments, strict=True)), step, self.state
        )

    def state_dict(self, *, spread: bool | None = None) -> dict[str, Any]:
        """Returns plain tensors and primitives, which load with `weights_only=True`. As in torch, nothing is copied.

        Args:
            spread: Gives every tensor the shape that it has in a sharded run, at some cost in size, so that any
                number of ranks can load it. `None` does so when `torch.distributed.checkpoint` or FSDP1 is the caller.
        """
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        state_dict = state_dict_for_caller(self, self._groups(), self._stepper.table, spread)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            result = post_hook(self, state_dict)
            state_dict = state_dict if result is None else result
        return state_dict

    @torch.no_grad()
    def torch_state_dict(self) -> dict[str, Any]:
        """Returns a state dict for torch's own optimizer, such as `torch.optim.AdamW`, decoded into host memory."""
        state_dict = pack(self.param_groups, torch_entries(self._groups(), self.state, self._stepper.table))
        return state_dict | {"param_groups": [torch_group(group) for group in state_dict["param_groups"]]}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint of leanadam's or of another library's, converting it to this optimizer's formats.

        Hyperparameters and `seed` come from the checkpoint. If the load is refused, the optimizer stays as it was.
        """
        state_dict = copy.copy(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            result = pre_hook(self, state_dict)
            state_dict = state_dict if result is None else result
        with signals_deferred():  # offloaded state is overwritten in place
            load(state_dict, self._groups(), self.state, self._stepper.table, self._ALWAYS_DECOUPLED)
        self._stepper.gradients.watch()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    @classmethod
    def __subclasses__(cls) -> list[Any]:
        """LightningCLI finds a short name among these, and `--optimizer AdamW` has to go on meaning torch's alone."""
        found: list[Any] = type.__subclasses__(cls)
        while namesakes := [each for each in found if _has_borrowed_name(each, from_torch=cls is Optimizer)]:
            found = [each for each in found if each not in namesakes]
            found += [child for each in namesakes for child in each.__subclasses__()]
        return found

    def __copy__(self) -> Optimizer:
        """As in torch, the copy shares the state and the groups, and has no hooks."""
        twin = object.__new__(type(self))
        own = {key: value for key, value in self.__getstate__().items() if key not in ("_settings", "_overrides")}
        # The stepper refers only weakly to the optimizer that built it.
        twin.__setstate__(own | {"state": self.state, "_stepper": self._stepper, "_original": self})
        return twin

    def __getstate__(self) -> dict[str, Any]:
        own = {"_settings": self._stepper.settings, "_overrides": self._stepper.table.overrides}
        entries = export_state(self._groups(), self.state, self._stepper.table, spread=False)
        own["_patterns"] = self._patterns
        return {**super().__getstate__(), "state": defaultdict(dict, entries), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        keys = {*state.get("defaults", self.__dict__.get("defaults", ()))}
        super().__setstate__(state)
        for key in set(self.defaults) - keys:  # torch adds one, which new groups would inherit
            del self.defaults[key]
        if "_settings" in state:
            self._build_stepper(self.__dict__.pop("_settings"))
            self._stepper.table.overrides = self.__dict__.pop("_overrides")
            self._stepper.table.find_embeddings(self.param_groups)
            self.state = defaultdict(ParamState, self.state)
            self._stepper.table.wrap(members(self._groups()), self.state)
            for number in range(len(self.param_groups)):
                self._stepper.add_group(self, number)

    def _build_stepper(self, options: Mapping[str, Any], zero: ZeroWrapper | None = None) -> None:
        self._stepper, optimizer = Stepper(read_settings(options), read_if_saved, zero), weakref.proxy(self)
        # A bound method would make a cycle, and the state would outlive the optimizer until a garbage collection.
        self._stepper.table.choose_state = lambda param, group: optimizer.choose_state(param, group)

    def _state_for(self, params: Sequence[Tensor]) -> str:
        """The `state` of a group that names none."""
        return str(self.defaults["state"])

    def _groups(self) -> Groups:
        """Trainers put in groups of their own making, which may lack our keys."""
        return [completed(group, self.defaults) for group in self.param_groups]

    def _member(self, param: Tensor, method: str) -> Member:
        member = next((member for member in members(self._groups()) if member.param is param), None)
        if member is None:
            raise ValueError(f"{method}() takes one of this optimizer's parameters, and this tensor is not one.")
        return member


def _has_borrowed_name(cls: type, from_torch: bool) -> bool:
    """The adapters' classes all have the names of other libraries' classes."""
    if cls.__module__.startswith("leanadam."):
        return from_torch and hasattr(torch.optim, cls.__name__)
    return cls.__module__.startswith("leanadam_")


class Adam(Optimizer):
    """Adam with L2 weight decay, and a choice of how its state is stored.

    It takes the arguments of `torch.optim.Adam`, with the same defaults, and the keywords of `Optimizer`.

    Args:
        bias_correction: `False` turns off both of Adam's bias corrections.
    """

    _RULE = "adam"

    @naming_our_keywords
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
        state_overrides: Mapping[Any, StateName] | None = None,
        placement: PlacementName = "device",
        buffer_bytes: int | None = None,
        resident_bytes: int | None = None,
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
        monitor: bool = False,
        announce: bool = False,
    ) -> None:
        options = {key: value for key, value in locals().items() if key in OPTIONS}
        super().__init__(
            params, **options | {"decoupled_weight_decay": decoupled_weight_decay or self._ALWAYS_DECOUPLED}
        )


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
        **options: Unpack[AdamOptions],
    ) -> None:
        if not options.get("decoupled_weight_decay", True):
            raise ValueError(f"{type(self).__name__} always decouples weight decay: use Adam for L2 decay.")
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
