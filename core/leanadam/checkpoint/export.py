"""State as it goes into a checkpoint: plain tensors and primitives, or DTensors where the parameter is one."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from leanadam.checkpoint.entries import is_ours
from leanadam.checkpoint.gathered import bits_as_numbers
from leanadam.formats import FP32, FP64
from leanadam.formats.coding import Coding
from leanadam.formats.stored import Stored
from leanadam.options.groups import GROUP_KEYS, NOT_PER_GROUP, Groups, Member, members, read_group, rule_of
from leanadam.state import convert
from leanadam.state.entry import ParamState, Purpose
from leanadam.state.marks import marks
from leanadam.state.shown import Offloaded, unwrapped
from leanadam.state.source import Source
from leanadam.state.table import State, StateTable
from leanadam.tensors.flat import is_flattened
from leanadam.tensors.shards import distribute, shard_of

_CPU = torch.device("cpu")


@torch.no_grad()
def export_state(groups: Groups, state: State, table: StateTable, spread: bool) -> dict[Any, Any]:
    """By parameter. It shares the live tensors, as torch's `state_dict` does, and it neither moves nor changes them."""
    entries = {key: value for key, value in state.items() if not isinstance(key, Tensor)}
    for member in members(groups):
        if (entry := state.get(member.param)) or table.has_extra_bits(member.param):
            try:
                entries[member.param] = _export_entry(member, entry, table, spread)
            except ValueError as error:
                warnings.warn(f"This state is saved as it is, and won't load. {error}", RuntimeWarning, stacklevel=2)
                entries[member.param] = (
                    {key: unwrapped(value) for key, value in entry.items()} if isinstance(entry, Mapping) else entry
                )
    return entries


def zero_entries(among: Iterable[Member], table: StateTable) -> dict[Any, Any]:
    """Spread entries, on the host, for parameters that have no state yet."""
    return {member.param: _entry_of(member, table.read(member, None), None, table, spread=True) for member in among}


def pack(groups: Groups, entries: Mapping[Any, Any]) -> dict[str, Any]:
    """Numbers the parameters, as torch does."""
    numbers = {member.param: member.position for member in members(groups)}
    return {
        "state": {numbers.get(key, key): entry for key, entry in entries.items()},
        "param_groups": [
            {key: _primitive(value) for key, value in group.items() if key not in NOT_PER_GROUP}
            | {"params": [numbers[param] for param in group["params"]]}
            for group in groups
        ],
    }


def decoded(source: Source, names: Iterable[str], param: Tensor, device: torch.device) -> dict[str, Tensor]:
    """These moments in the parameter's shape, and zeros for any that the source lacks."""
    shard, dtype = shard_of(param), torch.float64 if param.dtype == torch.float64 else torch.float32
    outputs = {name: torch.zeros(shard.local_shape, dtype=dtype, device=device) for name in names}
    convert.decode_into(outputs, source)
    return {name: distribute(output, shard.shape, param) for name, output in outputs.items()}


def torch_entries(groups: Groups, state: State, table: StateTable) -> dict[Tensor, dict[str, Any]]:
    sources = (
        (member.param, table.read(member, state[member.param])) for member in members(groups) if state.get(member.param)
    )
    return {param: _torch_entry(source, source.names, param) for param, source in sources if source.names}


def torch_group(group: dict[str, Any]) -> dict[str, Any]:
    """A parameter group with the keys that torch would give it, and any that a scheduler or the user added."""
    if group.get("rule") == "rms_scaled" or not group.get("bias_correction", True):
        warnings.warn(
            "torch's Adam has neither the RMS-scaled rule nor bias_correction=False: it will take other steps.",
            RuntimeWarning,
            stacklevel=2,
        )
    if group.get("stacked") is not None or (group.get("transposed") and group["adjust_lr_fn"] != "match_rms_adamw"):
        message = "torch's Muon knows only matrices that have a row for each output: it won't take this group's steps."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    ours = ("bias_correction", "factor_embeddings", "stacked", "transposed", *GROUP_KEYS)
    kept = {key: value for key, value in group.items() if key not in ours}
    return {**kept, "foreach": None, "fused": None, "capturable": False, "differentiable": False}


def hide_offloaded(entries: Mapping[Any, Any]) -> dict[Any, Any]:
    """With the state that rests off its parameter's device in handles, which only `load_state_dict` opens."""

    def hidden(value: Any, param: Tensor) -> Any:
        is_away = any(isinstance(each, Tensor) and each.device != param.device for each in tree_leaves(value))
        return Offloaded(value) if is_away else value

    return {
        key: {name: hidden(value, key) for name, value in entry.items()}
        if isinstance(key, Tensor) and isinstance(entry, Mapping) and is_ours(entry)
        else entry
        for key, entry in entries.items()
    }


def _torch_entry(source: Source, names: Iterable[str], param: Tensor) -> dict[str, Any]:
    return {"step": torch.tensor(source.step, dtype=torch.float32, device=_CPU), **decoded(source, names, param, _CPU)}


def _gathered_entry(member: Member, source: Source, table: StateTable) -> dict[str, Any]:
    coding = None if source.names else table.arrival(member, read_group(member.group), source).target.coding
    entry = _torch_entry(source, coding.names if coding else source.names, member.param)
    return entry | bits_as_numbers(coding.weights if coding else source.weights, source.extra_bits, member.param.shape)


def _export_entry(member: Member, entry: Any, table: StateTable, spread: bool) -> dict[str, Any]:
    source = table.read(member, entry)
    has_state = source.names or source.step or source.extra_bits
    return _entry_of(member, source, entry, table, spread) if has_state else dict(source.others)


def _entry_of(member: Member, source: Source, entry: Any, table: StateTable, spread: bool) -> dict[str, Any]:
    param, shard = member.param, shard_of(member.param)
    if spread and is_flattened(param):
        return _gathered_entry(member, source, table)
    was = entry.purpose if isinstance(entry, ParamState) else None
    # A load goes on in the saved weight mode under "auto", whereas a group that has just been set to "auto" leaves it.
    leaves_mode = was and was.storage.weights and member.group["weights"] == "auto"
    stored = source.stored if source.names and not (source.is_made_up or leaves_mode) else None
    is_live = stored and isinstance(entry, ParamState) and entry.stored and entry.is_intact()
    stored = stored or _encoded(member, source, table, was)
    if not shard.keeps_blocks(stored.layout) and (shard.distributed or spread):
        stored = convert.spread(stored)
    whole = stored.coding.layout(shard.shape, shard.shape)
    tensors: dict[str, Any] = {
        spec.name: distribute(stored.tensors[spec.name], spec.shape(whole), param, spec.summed_dims(whole))
        for spec in stored.coding.specs
    }
    if is_live:
        tensors |= {name: entry.export_pages(name) for name in stored.coding.resized}
    else:
        tensors |= {name: tuple(tensors[name]) for name in stored.coding.resized}
    step = entry.export_step() if is_live else torch.tensor(source.step, device=_CPU)
    return {**source.others, "step": step, **tensors, **marks(stored)}


def _encoded(member: Member, source: Source, table: StateTable, was: Purpose | None) -> Stored:
    """What the next step will make of an edit, made on the host. If that step will refuse it, it is kept in fp32."""
    param, (stream,) = member.param, table.streams([(member, source)])
    try:
        target = table.arrival(member, read_group(member.group), source, was).target._replace(stream=stream)
    except ValueError:
        buffers = rule_of(member.group).buffers_in(source.names)
        coding = Coding(FP64 if param.dtype == torch.float64 else FP32, source.weights, 1, buffers)
        target = Stored.empty(coding, shard_of(param), param.device, param.dtype, member.group["seed"], stream)
    if (own := source.stored) and own.is_like(target) and all(map(Tensor.is_contiguous, own.all_tensors())):
        return target._replace(tensors=own.tensors)
    target = target._replace(tensors={spec.name: spec.zeros(target.layout, _CPU) for spec in target.coding.specs})
    convert.convert(source, target, param)
    return target


def _primitive(value: Any) -> Any:
    """Schedules that use NumPy leave its scalars in the groups, and `weights_only=True` refuses those."""
    if type(value) in (tuple, list):
        return type(value)(map(_primitive, value))
    return value.tolist() if type(value).__module__ == "numpy" else value
