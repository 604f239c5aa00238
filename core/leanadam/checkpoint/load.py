"""Loads a state dict. torch's own loader would cast every tensor to its parameter's dtype."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from leanadam.choices import one_of
from leanadam.options import NOT_PER_GROUP, tidy_group
from leanadam.rules import RULES
from leanadam.slots import Slots, State, members

_LIVE_KEYS = ("params", "state", "block_size", "rule")
_IMPLEMENTATION_KEYS = ("foreach", "fused", "capturable", "differentiable")


def load(checkpoint: Any, groups: Sequence[dict[str, Any]], state: State, slots: Slots, always_decoupled: bool) -> None:
    """Checks all of `checkpoint` before it changes anything."""
    saved_groups, saved_state = _read_outline(checkpoint, groups)
    automatic = {i for i, group in enumerate(groups) if group["weights"] in ("auto", slots.adopted_weights.get(i))}
    merged = [_merge(groups[i], saved, i in automatic, always_decoupled) for i, saved in enumerate(saved_groups)]
    keys = [key for group in saved_groups for key in group["params"]]
    if strays := set(saved_state) - set(keys):
        raise ValueError(f"The checkpoint is damaged: it has state for {sorted(map(str, strays))[:3]}, in no group.")
    intakes = [(member, slots.inspect(member, saved_state.get(keys[member.position]))) for member in members(merged)]

    arrivals = [(member, intake) for member, intake in intakes if intake.source is not None]
    loaded = {id(member.param) for member, _ in arrivals}
    slots.admit(arrivals, state, copy=True)
    for param in [param for param in state if id(param) not in loaded]:
        del state[param]
    for live, new in zip(groups, merged, strict=True):
        live.update(new)
    slots.adopted_weights = {number: groups[number]["weights"] for number in automatic}


def _read_outline(
    checkpoint: Any, groups: Sequence[Mapping[str, Any]]
) -> tuple[Sequence[Mapping[str, Any]], Mapping[Any, Any]]:
    if not isinstance(checkpoint, Mapping) or "param_groups" not in checkpoint:
        found = f"a dict with the keys {list(checkpoint)[:5]}" if isinstance(checkpoint, Mapping) else type(checkpoint)
        raise ValueError(f"Expected an optimizer's state dict, with 'state' and 'param_groups', but got {found}.")
    saved_groups, saved_state = checkpoint["param_groups"], checkpoint.get("state")
    if not (
        isinstance(saved_state, Mapping)
        and isinstance(saved_groups, list | tuple)
        and all(isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple) for group in saved_groups)
        and all(isinstance(key, int | str) for group in saved_groups for key in group["params"])
    ):
        raise ValueError("The checkpoint is damaged: its 'state' or 'param_groups' is not laid out as torch's is.")
    saved_sizes, sizes = ([len(group["params"]) for group in each] for each in (saved_groups, groups))
    if saved_sizes != sizes:
        raise ValueError(
            f"The checkpoint's parameter groups have {saved_sizes} parameters, and this optimizer's have {sizes}. "
            "Build the optimizer with the groups that it was saved with."
        )
    return saved_groups, saved_state


def _merge(
    live: Mapping[str, Any], saved: Mapping[str, Any], automatic: bool, always_decoupled: bool
) -> dict[str, Any]:
    """Hyperparameters and seed come from the checkpoint. How state is stored stays as the user has just asked."""
    if missing := [key for key in ("lr", "betas", "eps", "weight_decay") if key not in saved]:
        raise ValueError(f"The checkpoint is not an Adam optimizer's: a parameter group lacks {missing}.")
    kept = {*_LIVE_KEYS, *_IMPLEMENTATION_KEYS, *NOT_PER_GROUP}
    if not automatic:
        kept.add("weights")
    if always_decoupled:
        kept.add("decoupled_weight_decay")
    merged = {**live, **copy.deepcopy({key: value for key, value in saved.items() if key not in kept})}
    if "param_names" in merged and len(merged["param_names"]) != len(merged["params"]):
        raise ValueError("The checkpoint is damaged: a group's 'param_names' don't match its 'params'.")
    tidy_group(merged, new=False)
    if (rule := one_of("rule", saved.get("rule", live["rule"]), RULES)) != live["rule"]:
        warnings.warn(
            f"The checkpoint's learning rate, now in use, was for the '{rule}' rule, not for '{live['rule']}'.",
            RuntimeWarning,
            stacklevel=2,
        )
    return merged
