"""Stand-ins for an optimizer's class, which divide the Trainer's groups before they build it."""

from __future__ import annotations

from typing import Any

import torch


class OverridesAsGroups(torch.optim.Optimizer):
    """Builds an `optimizer_class`, with overridden parameters in groups of their own.

    It serves `embedding_state` under DeepSpeed's ZeRO, which flattens each group into one tensor with one format.
    """

    def __new__(
        cls, groups: list[dict[str, Any]], *, optimizer_class: type, state_overrides: dict[Any, str], **keywords: Any
    ) -> Any:
        parts: dict[tuple[int, str | None], dict[str, Any]] = {}
        for number, group in enumerate(groups):
            for param in group["params"]:
                state = state_overrides.get(param)
                own = {"params": []} if state is None else {"params": [], "state": state}
                parts.setdefault((number, state), group | own)["params"].append(param)
        return optimizer_class(list(parts.values()), **keywords)


class GroupedByModel(torch.optim.Optimizer):
    """Builds an `optimizer_class` on what `config.groups` makes of the Trainer's groups, as Muon needs."""

    def __new__(cls, groups: list[dict[str, Any]], *, optimizer_class: type, divide: Any, **keywords: Any) -> Any:
        return optimizer_class(divide(groups), **keywords)


def divided(config: Any, model: Any, groups: list[dict[str, Any]]) -> Any:
    if model is None:
        raise ValueError(f"{config.optimizer_class.__name__} needs the model: pass it to optimizer_cls_and_kwargs.")
    return config.groups(model, groups)
