"""`state_overrides`: reading it, and finding the parameters that its names and patterns mean."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from leanadam.formats import FORMATS
from leanadam.options.checks import one_of
from leanadam.options.keywords import StateName

_PAIR = re.compile(r"([^\s:=,;][^\s:=]*)\s*[:=]\s*(\w+)(?:[\s,;]+|$)")
# What DDP, torch.compile, FSDP, activation checkpointing, Fabric and peft put into names.
_WRAPPERS = re.compile(
    r"\.(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module|base_model\.model|base_layer"
    r"|modules_to_save\.[^.]+)(?=\.)"
)
_EXAMPLE = "such as {'embed_tokens': 'fp32', 'layers.*.mlp': 'int4'}"


def read_overrides(option: str, overrides: Any) -> dict[Any, str]:
    """From a mapping, or from text such as `embed_tokens:fp32,lm_head:fp32`, with or without braces and quotes."""
    if isinstance(overrides, str):
        text = re.sub("[{}'\"\u2018\u2019\u201c\u201d]", "", overrides).strip()
        pairs, is_valid = _PAIR.findall(text), not _PAIR.sub("", text)
    else:
        pairs = list(overrides.items()) if (is_valid := isinstance(overrides, Mapping)) else []
    if not is_valid:
        raise ValueError(f"Invalid {option}: give a dict of parameters or their names, {_EXAMPLE}.")
    result: dict[Any, str] = {}
    for typed, state in pairs:
        if not isinstance(key := typed.strip(". \t") if isinstance(typed, str) else typed, str | Tensor):
            raise ValueError(f"Invalid {option}: a key is one of the parameters or a name in quotes, not {key!r}.")
        if key in result:
            raise ValueError(f"Invalid {option}: {key!r} is given twice.")
        result[key] = one_of(f"state in {option}", state, FORMATS)
    return result


def match_state_overrides(
    model: nn.Module | Iterable[tuple[str, Tensor]], overrides: Mapping[Any, StateName] | str | None
) -> dict[Tensor, StateName]:
    """Returns `overrides` with parameters in place of names and patterns, for an optimizer that gets no names.

    Args:
        model: A module, in which a tied weight goes by all its names, or named parameters. Frozen ones are left out.
        overrides: As for the keyword `state_overrides`.
    """
    if not overrides:
        return {}
    named = list(model.named_parameters(remove_duplicate=False) if isinstance(model, nn.Module) else model)
    found: dict[Tensor, Any] = resolve(read_overrides("state_overrides", overrides), named)
    return {param: state for param, state in found.items() if param.requires_grad}


def names_in(groups: Sequence[Mapping[str, Any]]) -> list[tuple[str, Tensor]]:
    """A sharding wrapper may leave a group all its names and only some of its parameters."""
    named = [group for group in groups if len(group.get("param_names") or ()) == len(group["params"])]
    return [pair for group in named for pair in zip(group.get("param_names") or (), group["params"], strict=True)]


def resolve(overrides: Mapping[Any, str], named: Sequence[tuple[str, Tensor]]) -> dict[Tensor, str]:
    """Where keys overlap, the one with the fewest matches wins: YAML's tools don't all keep their order."""
    matches = {key: _matches(key, named) for key in overrides if isinstance(key, str)}
    winners: dict[Tensor, str] = {}
    for key in sorted(matches, key=lambda key: len(matches[key])):
        for param, name in matches[key].items():
            first = winners.setdefault(param, key)
            if len(matches[first]) == len(matches[key]) and overrides[first] != overrides[key]:
                raise ValueError(
                    f"Invalid state_overrides: '{first}' and '{key}' give {name} different formats, and neither "
                    "matches fewer parameters. Narrow one of them, or drop it."
                )
    by_parameter = {key: state for key, state in overrides.items() if key not in matches}
    return {param: overrides[key] for param, key in winners.items()} | by_parameter


def _matches(key: str, named: Sequence[tuple[str, Tensor]]) -> dict[Tensor, str]:
    """The parameter whose whole name it is, or else those whose names have it between dots."""
    if not named:
        raise ValueError(
            f"state_overrides has the name '{key}', and the optimizer has no names. Give it model.named_parameters(), "
            "or pass state_overrides=leanadam.match_state_overrides(model, ...). In LightningCLI, give the module a "
            "config, such as leanadam.AdamW8bitConfig."
        )
    bare = _unwrapped(key)
    pattern = re.compile(fnmatch.translate(f"*.{bare or key}.*"))
    found = {param: name for name, param in named if _unwrapped(name) == bare} or {
        param: name
        for name, param in named
        # The second dot lets "*.bias" match "bias".
        if pattern.match(f"..{_unwrapped(name)}.") or pattern.match(f"..{name}.")
    }
    if not found:
        parts = {part for name, _ in named for part in (name, *name.split("."))}
        nearest = sorted((part for part in parts if key in part), key=len) or difflib.get_close_matches(key, parts)
        raise ValueError(
            f"Invalid state_overrides: '{key}' matches no parameter. "
            + (f"Did you mean '{nearest[0]}'? " if nearest else f"The names are such as '{named[0][0]}'. ")
            + "A key matches whole parts of a name, and * stands for any text. named_parameters() gives a tied weight "
            "only its first name, and leanadam.match_state_overrides(model, ...) knows them all."
        )
    return found


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", f".{name}.").strip(".")
