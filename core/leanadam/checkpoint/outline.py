"""A state dict's groups, and which entry belongs to which."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from leanadam.checkpoint.foreign import first_moment, refuse_partitions, translate_group, with_step
from leanadam.options.groups import NOT_PER_GROUP

# Of the run that saved it, and not of its state.
_DROPPED = {"foreach", "fused", "capturable", "differentiable", *NOT_PER_GROUP}


def read_outline(checkpoint: Any) -> tuple[list[dict[str, Any]], dict[Any, Any]]:
    """The groups, under our keys, and the entries, which are not checked yet."""
    if isinstance(checkpoint, Mapping):
        refuse_partitions(checkpoint)
    if not isinstance(checkpoint, Mapping) or "param_groups" not in checkpoint:
        found = f"a dict with the keys {list(checkpoint)[:5]}" if isinstance(checkpoint, Mapping) else type(checkpoint)
        raise ValueError(f"Expected an optimizer's state dict, with 'state' and 'param_groups', but got {found}.")
    saved_groups, state = checkpoint["param_groups"], checkpoint.get("state")
    if not (
        isinstance(state, Mapping) and isinstance(saved_groups, list | tuple) and all(map(_is_group, saved_groups))
    ):
        raise ValueError("The checkpoint is damaged: its 'state' or 'param_groups' is not laid out as torch's is.")
    listed = {key for group in saved_groups for key in group["params"]}
    state = _with_numbers_rejoined(state, listed)
    unlisted = set(state) - listed
    # Wrappers keep things of their own in `state`, under names.
    if strays := {key for key in unlisted if not isinstance(key, str) or key.isdigit() or _is_entry(state[key])}:
        raise ValueError(f"The checkpoint is damaged: it has state for {sorted(map(str, strays))[:3]}, in no group.")

    groups: list[dict[str, Any]] = []
    entries = {key: state[key] for key in unlisted}
    for group in saved_groups:
        own = {key: with_step(state[key], group) for key in group["params"] if key in state}
        groups.append({k: v for k, v in translate_group(group, list(own.values())).items() if k not in _DROPPED})
        entries |= own
    return groups, entries


def _with_numbers_rejoined(state: Mapping[Any, Any], listed: set[int | str]) -> dict[Any, Any]:
    """torch.distributed.checkpoint fills the tensors under the key 0 in place, and writes all else back under "0"."""
    joined = dict(state)
    for key in listed:
        parts = state.get(key, {}), state.get(str(key))
        if str(key) not in listed and all(isinstance(part, Mapping) for part in parts):
            joined[key] = {**parts[0], **joined.pop(str(key))}
    return joined


def _is_entry(value: Any) -> bool:
    return isinstance(value, Mapping) and ("version" in value or first_moment(value) is not None)


def _is_group(group: Any) -> bool:
    if not (isinstance(group, Mapping) and isinstance(keys := group.get("params"), list | tuple)):
        return False
    names = group.get("param_names", keys)
    return (
        all(isinstance(key, int | str) for key in keys) and isinstance(names, list | tuple) and len(names) == len(keys)
    )
