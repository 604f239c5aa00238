"""The layout of `state_dict()` for each engine that asks for it, and gives no argument to say what it needs."""

from __future__ import annotations

from typing import Any

import torch

from leanadam.checkpoint.export import export_state, hide_offloaded, pack, zero_entries
from leanadam.checkpoint.gathered import name_weight_modes
from leanadam.checkpoint.ranks import with_rank
from leanadam.checkpoint.templates import template_for_whole, with_groups_as_templates, with_state_as_template
from leanadam.options.groups import Groups, members
from leanadam.state import callers
from leanadam.state.table import StateTable
from leanadam.tensors.flat import is_flattened, is_split


@torch.no_grad()
def state_dict_for_caller(
    optimizer: torch.optim.Optimizer, groups: Groups, table: StateTable, spread: bool | None
) -> dict[str, Any]:
    state = optimizer.state
    if spread is None and callers.is_for_moving_to_the_device():
        return pack(groups, hide_offloaded(export_state(groups, state, table, spread=False)))
    if spread is None and (whole := callers.whole_being_loaded(optimizer)):
        return template_for_whole(*whole, groups)

    is_for_dcp, is_by_name = callers.is_for_distributed_checkpoint(), callers.is_for_gathering()
    params = [member.param for member in members(groups)]
    is_flat, is_given = any(map(is_flattened, params)), spread is not None
    if spread is None:
        spread = is_by_name if is_flat else is_for_dcp
    entries = export_state(groups, state, table, spread)
    lacking = [member for member in members(groups) if member.param.requires_grad and member.param not in entries]
    if spread and is_flat:  # FSDP1 wants state for every parameter
        entries |= zero_entries([member for member in lacking if member.param.numel()], table)
    elif is_by_name and entries:  # set_optimizer_state_dict wants a key for every parameter
        entries |= {member.param: {} for member in lacking}
    elif is_by_name:  # torch makes no state while a gradient is held, and a copy of no state would restore nothing
        entries = zero_entries(lacking, table)

    state_dict = pack(groups, entries)
    if spread and is_flat:
        name_weight_modes(state_dict)
    if spread or is_for_dcp:
        state_dict = with_groups_as_templates(state_dict, groups, is_gathered=spread and is_flat)
    elif lacking:
        state_dict = with_state_as_template(state_dict, groups)
    if is_split(params) and not is_by_name:
        return with_rank(state_dict, as_key=is_for_dcp and not is_given)
    return state_dict
