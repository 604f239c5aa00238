"""Loads a state dict. torch's own loader would cast every tensor to its parameter's dtype."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from leanadam.checkpoint.outline import read_outline
from leanadam.choices import one_of
from leanadam.options import tidy_group
from leanadam.rules import RULES
from leanadam.slots import Slots, State, members

_LIVE_KEYS = ("params", "state", "block_size", "rule")


def load(checkpoint: Any, groups: Sequence[dict[str, Any]], state: State, slots: Slots, always_decoupled: bool) -> None:
    """Checks all of `checkpoint` before it changes anything."""
    saved_groups, saved_state = read_outline(checkpoint)
    saved_sizes, sizes = ([len(group["params"]) for group in each] for each in (saved_groups, groups))
    if saved_sizes != sizes:
        raise ValueError(
            f"The checkpoint's parameter groups have {saved_sizes} parameters, and this optimizer's have {sizes}. "
            "Build the optimizer with the groups that it was saved with."
        )
    automatic = {i for i, group in enumerate(groups) if group["weights"] in ("auto", slots.adopted_weights.get(i))}
    merged = [_merge(groups[i], saved, i in automatic, always_decoupled) for i, saved in enumerate(saved_groups)]
    keys = [key for group in saved_groups for key in group["params"]]
    intakes = [(member, slots.inspect(member, saved_state.get(keys[member.position]))) for member in members(merged)]

    arrivals = [(member, intake) for member, intake in intakes if intake.source is not None]
    loaded = {id(member.param) for member, _ in arrivals}
    slots.admit(arrivals, state, copy=True)
    for param in [param for param in state if id(param) not in loaded]:
        del state[param]
    for live, new in zip(groups, merged, strict=True):
        live.update(new)
    slots.adopted_weights = {number: groups[number]["weights"] for number in automatic}


def _merge(
    live: Mapping[str, Any], saved: Mapping[str, Any], automatic: bool, always_decoupled: bool
) -> dict[str, Any]:
    """Hyperparameters and seed come from the checkpoint. How state is stored stays as the user has just asked."""
    names, saved_names = (list(map(str, each.get("param_names", ()))) for each in (live, saved))
    if names != saved_names and sorted(names) == sorted(saved_names):
        raise ValueError(
            f"The checkpoint has these parameters in another order: give them as {saved_names[:3]} and so on."
        )
    kept = {*_LIVE_KEYS}
    if not automatic:
        kept.add("weights")
    if always_decoupled:
        kept.add("decoupled_weight_decay")
    merged = {**live, **copy.deepcopy({key: value for key, value in saved.items() if key not in kept})}
    tidy_group(merged, new=False)
    if (rule := one_of("rule", saved.get("rule", live["rule"]), RULES)) != live["rule"]:
        warnings.warn(
            f"The checkpoint's learning rate, now in use, was for the '{rule}' rule, not for '{live['rule']}'.",
            RuntimeWarning,
            stacklevel=2,
        )
    if always_decoupled and merged["weight_decay"] and saved.get("decoupled_weight_decay") is False:
        message = "The checkpoint's weight_decay, now in use, was L2 decay, and this optimizer decouples it."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return merged
