"""The layout of `state_dict()` for each engine that asks for it, and gives no argument to say what it needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from leanadam.checkpoint.export import hide_offloaded, pack
from leanadam.checkpoint.templates import as_templates, template_for_whole
from leanadam.options.groups import Groups, members
from leanadam.state import callers
from leanadam.tensors.flat import is_flattened


def state_dict_for_caller(
    optimizer: torch.optim.Optimizer, groups: Groups, export: Callable[[bool], dict[Any, Any]]
) -> dict[str, Any]:
    """`export` gives the entries by parameter, and takes whether to spread them."""
    if callers.is_for_moving_to_the_device():
        return pack(groups, hide_offloaded(export(False)))
    if not callers.is_for_distributed_checkpoint():
        return pack(groups, export(False))
    if any(is_flattened(member.param) for member in members(groups)):  # FSDP1 makes the template
        if not callers.is_for_gathering() and torch.distributed.get_world_size() > 1:
            raise RuntimeError(
                "torch.distributed.checkpoint would keep only one rank's shard of FSDP1's optimizer state: give it "
                "get_optimizer_state_dict(model, optimizer), not the optimizer."
            )
        return pack(groups, export(True))
    if whole := callers.whole_being_loaded(optimizer):
        return template_for_whole(*whole, groups)
    return as_templates(pack(groups, export(True)), groups)
