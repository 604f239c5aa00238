"""The optimizers in a trainer's checkpoint, read with no model at hand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.checkpoint.entries import claimed_shape, is_ours, read_entry
from leanadam.checkpoint.foreign import author
from leanadam.checkpoint.outline import read_outline
from leanadam.checkpoint.pickles import Opaque
from leanadam.formats import FP64
from leanadam.options.checks import integer
from leanadam.options.groups import rule_of
from leanadam.rules import RULES
from leanadam.state.source import Source
from leanadam.tensors.shards import Shard
from leanadam.weights import WIDE

_DEEPEST = 3


class SavedState(NamedTuple):
    """One parameter's, checked."""

    key: int | str
    name: str
    group: Mapping[str, Any]
    entry: Mapping[str, Any]
    shape: tuple[int, ...]
    source: Source

    @property
    def format(self) -> str:
        return self.source.stored.coding.format.name if self.source.stored else author(self.entry)

    @property
    def stand_in(self) -> Tensor:
        """For the parameter. Its dtype matters only in that it calls for such state."""
        is_double = self.format == FP64.name or getattr(self.entry.get("exp_avg"), "dtype", None) == torch.float64
        dtype = torch.float64 if is_double else torch.float32 if self.source.weights is WIDE else torch.bfloat16
        return torch.empty(self.shape, dtype=dtype, device="meta")


class SavedOptimizer(NamedTuple):
    place: str
    """The keys that lead to it in the file."""
    state_dict: MutableMapping[str, Any]
    groups: list[dict[str, Any]]
    states: list[SavedState]


def optimizers_in(contents: Any) -> list[SavedOptimizer]:
    """Another kind of optimizer beside an Adam is passed over."""
    places = list(_search(contents, "", _DEEPEST, set()))
    found = [_read(*each) for each in [each for each in places if _may_be_readable(each[1])] or places]
    if not found:
        keys = f" Its keys are {list(contents)[:8]}." if isinstance(contents, Mapping) else ""
        raise ValueError(f"It holds no optimizer's state, which has the keys 'state' and 'param_groups'.{keys}")
    return found


def _may_be_readable(state_dict: Mapping[str, Any]) -> bool:
    groups = state_dict["param_groups"]
    return not isinstance(groups, list | tuple) or any(
        not isinstance(each, Mapping) or "betas" in each or any(rule.may_be_of(each) for rule in RULES.values())
        for each in groups
    )


def _search(value: Any, place: str, depth: int, seen: set[int]) -> Iterator[tuple[str, MutableMapping[str, Any]]]:
    if not isinstance(value, Mapping | list | tuple) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, MutableMapping) and "param_groups" in value:
        yield place, value
        return
    if depth:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _search(item, f"{place}[{key!r}]", depth - 1, seen)


def _read(place: str, state_dict: MutableMapping[str, Any]) -> SavedOptimizer:
    groups, entries = read_outline(state_dict)
    members = [
        (group, *pair)
        for group in groups
        for pair in zip(group["params"], group.get("param_names", group["params"]), strict=True)
    ]
    states = []
    for position, (group, key, name) in enumerate(members):
        entry, label = entries.pop(key, None), name if isinstance(name, str) else f"parameter {key}"
        if entry is None or (isinstance(entry, Mapping) and not entry):
            continue
        try:
            rule = rule_of({"rule": "adam", **group})
            shape = (claimed_shape(entry, rule) if isinstance(entry, Mapping) else None) or ()
            if isinstance(entry, Mapping) and is_ours(entry) and "seed" not in group:
                raise ValueError("its group has no 'seed': the checkpoint is damaged")
            seed = integer("seed", group.get("seed", 0), 0, 2**63 - 1)
            source = read_entry(entry, torch.empty(0), Shard.whole(shape), rule, seed)
        except ValueError as error:
            raise ValueError(f"{label}: {_unbuilt_part(entry) or str(error).rstrip('.')}.") from error
        if source.names:
            source = source._replace(stream=position if source.stream is None else source.stream)
            states.append(SavedState(key, label, group, entry, shape, source))
    return SavedOptimizer(place, state_dict, groups, states)


def _unbuilt_part(entry: Any) -> str | None:
    """An entry with an object in place of a tensor or a number is not damaged, though it can't be read."""
    parts = [entry, *(entry.values() if isinstance(entry, Mapping) else ())]
    name = next((each.name for each in parts if type(each) is Opaque), None)
    return name and f"its state holds an object from {name}, which can't be read without running that code"
