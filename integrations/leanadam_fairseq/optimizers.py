"""A `FairseqOptimizer` for each of leanadam's variants."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar

from fairseq import optim
from torch import Tensor

import leanadam
from leanadam_fairseq import flags
from leanadam_fairseq.fully_sharded import mark_flat_shards
from leanadam_fairseq.grouping import grouped, overrides_for

_log = logging.getLogger("fairseq.optim.leanadam")


class LeanOptimizer(optim.FairseqOptimizer):  # type: ignore[misc]
    config_class: ClassVar[type[leanadam.Config]]

    def __init__(self, cfg: Any, params: Iterable[Tensor]) -> None:
        super().__init__(cfg)
        self._config = flags.read(self.config_class, cfg)
        params = list(params)
        if self.supports_flat_params:  # or else fairseq refuses them itself
            mark_flat_shards(params)
        self._keywords = {"announce": True, "state_overrides": overrides_for(self._config, params)}
        optimizer: Any = self._config.build(grouped(self._config, params), **self._keywords)
        # Or --memory-efficient-fp16 would put the checkpoint's own tensors in place of the loaded state.
        optimizer.disable_mem_eff_fp16_loading_hack = True
        self._optimizer = optimizer
        self._updates = 0

    @property
    def optimizer_config(self) -> dict[str, Any]:
        """`--zero-sharding os` builds the optimizer again from this."""
        return self._config.keywords() | self._keywords

    @property
    def supports_memory_efficient_fp16(self) -> bool:
        return True

    @property
    def supports_flat_params(self) -> bool:
        return not self._config.needs_whole_tensors()

    def step(self, closure: Any = None, scale: float = 1.0, groups: Any = None) -> None:
        super().step(closure, scale, groups)
        self._updates += 1
        if self._config.monitor and (self._updates in (10, 100) or self._updates % 1000 == 0):
            _log.info("%s", self._local.health())

    def load_state_dict(self, state_dict: dict[str, Any], optimizer_overrides: dict[str, Any] | None = None) -> None:
        state_dict = state_dict | {"param_groups": list(map(self._with_its_decay, state_dict["param_groups"]))}
        if self._local is self._optimizer:
            self._optimizer.load_state_dict(state_dict)
        else:
            self._load_share(state_dict)
        for group in self.param_groups:
            group.update(optimizer_overrides or {})

    @property
    def _local(self) -> Any:
        """The optimizer that `--zero-sharding os` has wrapped, or else the only one."""
        return getattr(self._optimizer, "optim", self._optimizer)

    def _with_its_decay(self, saved: dict[str, Any]) -> dict[str, Any]:
        """fairseq's own Adams decouple their weight decay, and their groups have no key that says so."""
        asks_for_l2 = self._local.defaults.get("decoupled_weight_decay") is False
        if not (asks_for_l2 and saved.get("weight_decay") and saved.get("decoupled_weight_decay", True)):
            return saved
        warnings.warn(
            "The checkpoint's weight decay is decoupled, and stays so, although this optimizer's would be L2. "
            "--reset-optimizer starts afresh with L2 decay.",
            RuntimeWarning,
            stacklevel=2,
        )
        return saved | {"decoupled_weight_decay": True}

    def _load_share(self, state_dict: dict[str, Any]) -> None:
        """The wrapper's own loader would take the state to the device, and prefer the saved `state` option."""
        saved, wholes, shares = state_dict["param_groups"], self.param_groups, self._local.param_groups
        saved_sizes, sizes = (" + ".join(str(len(group["params"])) for group in each) for each in (saved, wholes))
        if saved_sizes != sizes:
            raise ValueError(f"The checkpoint has {saved_sizes} parameters, not {sizes}.")
        key_of = dict(zip(self.params, (key for group in saved for key in group["params"]), strict=True))
        groups = [
            {**group, "params": [key_of[param] for param in share["params"]]}
            for group, share in zip(saved, shares, strict=True)
        ]
        keys = [key for group in groups for key in group["params"]]
        state = {key: state_dict["state"][key] for key in keys if key in state_dict["state"]}
        self._local.load_state_dict({"state": state, "param_groups": groups})
        for whole, share in zip(wholes, shares, strict=True):
            whole.update({key: value for key, value in share.items() if key != "params"})


def register() -> None:
    for name, variant in leanadam.VARIANTS.items():
        optim.OPTIMIZER_REGISTRY.pop(name, None)  # fairseq's own cpu_adam, which no longer starts
        optimizer = type(
            f"Lean{variant.config.optimizer_class.__name__}", (LeanOptimizer,), {"config_class": variant.config}
        )
        dataclass = flags.dataclass_for(variant.config)
        for made in (optimizer, dataclass):  # so that pickle finds them
            made.__module__ = __name__
            globals()[made.__name__] = made
        optim.register_optimizer(name, dataclass=dataclass)(optimizer)
