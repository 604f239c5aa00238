"""`embedding_state` under DeepSpeed's ZeRO, which flattens each group into one tensor with one format."""

from __future__ import annotations

from typing import Any

import torch


class OverridesAsGroups(torch.optim.Optimizer):
    """Builds an `optimizer_class`, with overridden parameters in groups of their own. The Trainer wants a class."""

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
