"""Options for single parameters, from `GlobalOptimManager`: ours, and bitsandbytes' own if that is imported."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Config = dict[str, Any]
Groups = Sequence[dict[str, Any]]

HYPERPARAMETERS = frozenset(("lr", "betas", "eps", "weight_decay"))


class GlobalOptimManager:
    """Gives single parameters their own `optim_bits`, `min_8bit_size`, `lr`, `betas`, `eps` or `weight_decay`.

    Its attributes are those of bitsandbytes' manager, so that one reader serves both.
    """

    def __init__(self) -> None:
        raise RuntimeError("There is one GlobalOptimManager: call GlobalOptimManager.get_instance().")

    @classmethod
    @functools.cache
    def get_instance(cls) -> GlobalOptimManager:
        manager = cls.__new__(cls)
        manager.initialize()
        return manager

    def initialize(self) -> None:
        """Forgets every override."""
        self.pid2config: dict[int, Config] = {}
        self.index2config: dict[tuple[int, int], Config] = {}
        self.module_weight_config_triple: list[tuple[torch.nn.Module, str, Config]] = []
        self._overridden: set[Tensor] = set()  # kept alive, or another tensor could come to have one's id

    def register_parameters(self, params: Iterable[Any]) -> None:
        """Notes the positions of the parameters overridden so far, for an optimizer that gets their replacements."""
        given = list(params)
        for number, group in enumerate(given if given and isinstance(given[0], dict) else [{"params": given}]):
            ids = enumerate(map(id, group["params"]))
            self.index2config |= {(number, index): self.pid2config[key] for index, key in ids if key in self.pid2config}

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Sets `key` to `value`, and all of `key_value_dict`, for these parameters."""
        changes = {**(key_value_dict or {}), **({} if key is None or value is None else {key: value})}
        for param in [parameters] if isinstance(parameters, Tensor) else parameters:
            self.pid2config.setdefault(id(param), {}).update(changes)
            self._overridden.add(param)

    def register_module_override(self, module: torch.nn.Module, param_name: str, config: Config) -> None:
        """Overrides whichever parameter the module has under this name when an optimizer looks."""
        self.module_weight_config_triple.append((module, param_name, config))


def overrides_of(param: Tensor, groups: Groups) -> Config:
    """Of one of the parameters in an optimizer's `groups`."""
    found: Config = {}
    for manager in _managers():
        for (number, index), config in manager.index2config.items():
            is_there = number < len(groups) and any(
                each is param for each in groups[number]["params"][index : index + 1]
            )
            if is_there and not _has_owner(config, manager, groups):
                found |= config
        found |= manager.pid2config.get(id(param), {})
        for module, name, config in manager.module_weight_config_triple:
            if getattr(module, name) is param:
                found |= config
    return found


def registered() -> Iterator[Config]:
    """The overrides of all parameters, of any optimizer."""
    for manager in _managers():
        yield from (*manager.pid2config.values(), *manager.index2config.values())
        yield from (config for _, _, config in manager.module_weight_config_triple)


def split(group: dict[str, Any], overrides: Callable[[Tensor], Config]) -> Iterator[dict[str, Any]]:
    """Cuts a group into runs of parameters that have the same hyperparameters. Their order stays."""
    changes = [{key: own[key] for key in HYPERPARAMETERS & own.keys()} for own in map(overrides, group["params"])]
    start = 0
    for change, run in itertools.groupby(changes):
        stop = start + len(list(run))
        yield group | change | {key: group[key][start:stop] for key in ("params", "param_names") if key in group}
        start = stop


def _managers() -> list[GlobalOptimManager]:
    theirs = getattr(sys.modules.get("bitsandbytes.optim.optimizer"), "GlobalOptimManager", GlobalOptimManager)
    return [kind.get_instance() for kind in dict.fromkeys((theirs, GlobalOptimManager))]


def _has_owner(config: Config, manager: GlobalOptimManager, groups: Groups) -> bool:
    """Whether its parameter is known, so that the position, which may be one in another optimizer, is not needed."""
    return any(config is each for _, _, each in manager.module_weight_config_triple) or any(
        config is manager.pid2config.get(id(param)) for group in groups for param in group["params"]
    )
