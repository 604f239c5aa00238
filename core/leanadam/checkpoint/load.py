"""Loads a state dict. torch's own loader would cast every tensor to its parameter's dtype."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from leanadam.checkpoint.entries import read_entry
from leanadam.checkpoint.outline import read_outline
from leanadam.checkpoint.ranks import own_shard
from leanadam.options.groups import Groups, Member, members, read_group, rule_of, tidy_group
from leanadam.state.callers import is_for_gathering
from leanadam.state.entry import ParamState
from leanadam.state.source import Source
from leanadam.state.table import State, StateTable
from leanadam.state.values import START_AFRESH
from leanadam.tensors.flat import is_flattened
from leanadam.tensors.shards import shard_of
from leanadam.weights import WEIGHT_MODES

_LIVE_KEYS = ("params", "state", "block_size", "rule", "factor_embeddings")


def load(checkpoint: Any, groups: Groups, state: State, table: StateTable, always_decoupled: bool) -> None:
    """Checks all of `checkpoint` before it changes anything."""
    saved_groups, entries = read_outline(own_shard(checkpoint))
    _refuse_empty_template(entries, state)
    _refuse_other_groups(groups, saved_groups)
    automatic = {i for i, group in enumerate(groups) if group["weights"] in ("auto", table.adopted_weights.get(i))}
    merged = [_merge(groups[i], saved, i in automatic, always_decoupled) for i, saved in enumerate(saved_groups)]
    options, keys = list(map(read_group, merged)), [key for group in saved_groups for key in group["params"]]
    saved = [(member, entries.get(keys[member.position])) for member in members(merged)]
    _warn_of_unasked_state(saved, state)
    sources = [(member, _read(member, entry)) for member, entry in saved if entry is not None and entry != {}]
    _warn_of_lost_bits(sources, saved_groups)
    arrivals = [table.arrival(member, options[member.group_number], each) for member, each in sources if each.names]
    stateless = {member.param: ParamState(each.others) for member, each in sources if not each.names}
    loaded = {each.member.param for each in arrivals}
    del sources, saved

    table.admit(arrivals, state, copy=True)
    table.keep_only(loaded)
    for key in [key for key in state if key not in loaded]:
        del state[key]
    state.update(stateless | {key: copy.deepcopy(entries[key]) for key in entries.keys() - keys})
    for live, new in zip(groups, merged, strict=True):
        live.update(new)
    table.adopted_weights = {number: groups[number]["weights"] for number in automatic}


def _read(member: Member, entry: Any) -> Source:
    """Other people's tensors go to the parameter's device, as they do in torch."""
    with member.named_in_errors():
        source = read_entry(entry, member.param, shard_of(member.param), rule_of(member.group), member.group["seed"])
    others = copy.deepcopy(dict(source.others))
    return source._replace(others=tree_map_only(Tensor, lambda tensor: tensor.to(member.param.device), others))


def _refuse_empty_template(entries: Mapping[Any, Any], state: State) -> None:
    if entries and all(entry == {} for entry in (*entries.values(), *state.values())) and is_for_gathering():
        state.clear()  # torch's look-ups have left empty entries, which it would take for state at the next try
        raise ValueError(
            "No state would be restored: PyTorch unflattens only the keys of a live state, and makes none while a "
            "parameter has a gradient. Call optimizer.zero_grad(), and load again."
        )


def _warn_of_unasked_state(saved: Sequence[tuple[Member, Any]], state: State) -> None:
    """Nothing that arrives tells whether the checkpoint had more."""
    unasked = sum(entry == {} and not state.get(member.param) for member, entry in saved if member.param.numel())
    if unasked and any(state.values()) and is_for_gathering():
        warnings.warn(
            f"{unasked} of the parameters got no state. From a flattened or copied state dict, PyTorch restores only "
            "what the optimizer has state for already. If the checkpoint has more, load it into a new optimizer.",
            RuntimeWarning,
            stacklevel=2,
        )


def _warn_of_lost_bits(sources: Sequence[tuple[Member, Source]], saved_groups: Groups) -> None:
    for member, source in sources:
        if is_flattened(member.param) and source.step and not source.extra_bits:
            mode = WEIGHT_MODES.get(str(saved_groups[member.group_number].get("weights")))
            if mode and mode.serving(member.param.dtype).specs:
                warnings.warn(
                    "No extra bits of the weights were loaded, so they start at zero. Under FSDP1, load without "
                    f"cpu_offload and full_state_dict, or build the optimizer with weights='{mode.name}'.",
                    RuntimeWarning,
                    stacklevel=2,
                )


def _refuse_other_groups(groups: Groups, saved_groups: Groups) -> None:
    saved_sizes, sizes = ([len(group["params"]) for group in each] for each in (saved_groups, groups))
    if saved_sizes != sizes:
        raise ValueError(
            f"The checkpoint's parameter groups have {saved_sizes} parameters, and this optimizer's have {sizes}. "
            "Build the optimizer with the groups that it was saved with."
        )
    for kind, names_of in (("parameters", _parameter_names), ("groups", _group_names)):
        if order := _other_order(names_of(groups), names_of(saved_groups)):
            raise ValueError(f"The checkpoint has these {kind} in another order: give them as {order[:3]} and so on.")


def _parameter_names(groups: Groups) -> list[str | None]:
    return [
        name and str(name) for group in groups for name in group.get("param_names") or [None] * len(group["params"])
    ]


def _group_names(groups: Groups) -> list[str | None]:
    return [name if isinstance(name := group.get("name"), str) else None for group in groups]


def _other_order(names: Sequence[str | None], saved_names: Sequence[str | None]) -> list[str | None]:
    """The saved order of the names that have changed places. Names that are merely others prove nothing."""
    common = (set(names) & set(saved_names)) - {None}
    moved = [
        pair for pair in zip(names, saved_names, strict=False) if pair[0] != pair[1] and not common.isdisjoint(pair)
    ]
    return [saved for _, saved in moved] if all(common.issuperset(pair) for pair in moved) else []


def _merge(
    live: Mapping[str, Any], saved: Mapping[str, Any], automatic: bool, always_decoupled: bool
) -> dict[str, Any]:
    """Hyperparameters and seed come from the checkpoint. How state is stored stays as the user has just asked."""
    rule = rule_of(live)
    # A group that names no rule is that of nanoT5's optimizer or of transformers' old AdamW, which look alike.
    saved_rule = rule_of({"rule": "adam", **saved})
    if saved_rule.buffers != rule.buffers:
        raise ValueError(
            f"The checkpoint is for the '{saved_rule.name}' rule, and this is '{rule.name}'. {START_AFRESH}."
        )
    kept = {*_LIVE_KEYS}
    if not automatic:
        kept.add("weights")
    if always_decoupled:
        kept.add("decoupled_weight_decay")
    merged = {**live, **copy.deepcopy({key: value for key, value in saved.items() if key not in kept})}
    tidy_group(merged, new=False)
    if (saved_rule.approximates or saved_rule.name) != (rule.approximates or rule.name) and "rule" in saved:
        warnings.warn(
            f"The checkpoint's learning rate, now in use, was for the '{saved_rule.name}' rule, not for '{rule.name}'.",
            RuntimeWarning,
            stacklevel=2,
        )
    if always_decoupled and merged["weight_decay"] and saved.get("decoupled_weight_decay") is False:
        message = "The checkpoint's weight_decay, now in use, was L2 decay, and this optimizer decouples it."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return merged
