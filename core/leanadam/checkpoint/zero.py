"""Loads under a ZeRO wrapper, which never calls its optimizer's `load_state_dict`.

By itself the wrapper would keep a second copy of all state, cast to the parameters' dtype, and would overwrite the
live groups' formats with the saved ones.
"""

from __future__ import annotations

from typing import Any

import torch

from leanadam.options.groups import GROUP_KEYS, rule_of


def load_own_part(
    optimizer: torch.optim.Optimizer, wrapper: torch.optim.Optimizer, state_dict: dict[str, Any]
) -> dict[str, Any] | None:
    """A hook on the wrapper's load. It gives this rank's state to `optimizer`, and leaves the wrapper the groups."""
    saved_groups = state_dict["param_groups"]
    if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in wrapper.param_groups]:
        return None  # the wrapper refuses it
    keys = {
        param: key
        for saved, group in zip(saved_groups, wrapper.param_groups, strict=True)
        for key, param in zip(saved["params"], group["params"], strict=True)
    }
    pairs = list(zip(saved_groups, optimizer.param_groups, strict=True))
    groups = [
        {key: value for key, value in saved.items() if key != "param_names"}
        | {"params": [keys[param] for param in own["params"]]}
        for saved, own in pairs
    ]
    state = {key: state_dict["state"][key] for group in groups for key in group["params"] if key in state_dict["state"]}
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    # In place, since the wrapper goes on to copy this very list's options into all groups.
    saved_groups[:] = [saved | {key: own[key] for key in (*rule_of(own).keys, *GROUP_KEYS)} for saved, own in pairs]
    return {**state_dict, "state": {}}
