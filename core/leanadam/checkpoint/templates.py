"""State dicts for `torch.distributed.checkpoint` to fill.

It loads into the keys, shapes and dtypes of a state dict that it is given, and passes over the rest. So for a load to
convert, that template must be laid out as the checkpoint is, and not as the live state is. An *outline* is a saved
entry or group with its tensors on the meta device.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from leanadam.checkpoint.entries import is_ours
from leanadam.formats.factors import FACTORS, ROWS, row_dims_of
from leanadam.options.groups import Groups, members
from leanadam.state.callers import load_being_planned
from leanadam.tensors.layout import Layout
from leanadam.tensors.shards import Shard, distribute, shard_of

Path = tuple[str | int, ...]


class Template(dict[Any, Any]):
    """A part of a state dict. When `dcp.load` comes to list it, the whole takes the checkpoint's layout."""

    params: Sequence[Tensor] = ()
    """Those that its entries are split like. There are none if FSDP1 has gathered and split the entries anew."""
    _fitted_to: object = None

    def items(self) -> Any:
        state_dict, metadata = load_being_planned()
        if metadata is not None and metadata is not self._fitted_to:
            self._fitted_to = metadata
            for path, own in _state_dicts_with(self, state_dict, ()):
                for part in filter(lambda part: isinstance(part, Template), _parts(own)):
                    part._fitted_to = metadata
                _fit(own, _outline_at(path, metadata))
        return super().items()

    def __deepcopy__(self, memo: dict[int, Any]) -> Template:
        return _template({key: copy.deepcopy(self[key], memo) for key in self}, self.params)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(super().items())  # `weights_only=True` refuses a call of dict


pytree.register_pytree_node(  # or tree_map would take it for a leaf
    Template,
    lambda template: (list(template.values()), list(template)),
    lambda values, keys: dict(zip(keys, values, strict=True)),
    flatten_with_keys_fn=lambda template: ([(pytree.MappingKey(k), template[k]) for k in template], list(template)),
)


def with_state_as_template(state_dict: dict[str, Any], groups: Groups) -> dict[str, Any]:
    """The groups stay plain dicts, since people log them with YAML or OmegaConf, which refuse a subclass."""
    return state_dict | {"state": _template(state_dict["state"], [member.param for member in members(groups)])}


def with_groups_as_templates(state_dict: dict[str, Any], groups: Groups, is_gathered: bool) -> dict[str, Any]:
    """They are the only part of a state dict that both `get_optimizer_state_dict` and FSDP1 hand on."""
    pairs = zip(state_dict["param_groups"], groups, strict=True)
    templates = [_template(packed, () if is_gathered else list(live["params"])) for packed, live in pairs]
    return state_dict | {"param_groups": templates}


def template_for_whole(saved: Mapping[str, Any], is_broadcast: bool, groups: Groups) -> dict[str, Any]:
    """For a full state dict, which only rank 0 may have. All is on the host, since torch wants it on one device."""
    shared = [
        pytree.tree_map_only(Tensor, lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), saved)
    ]
    if is_broadcast:
        torch.distributed.broadcast_object_list(shared, src=0)
    if not shared[0]:
        raise ValueError("This rank was given no state dict. If only rank 0 has it, set broadcast_from_rank0=True.")
    entries, saved_groups = shared[0]["state"], shared[0]["param_groups"]
    keys = [key for group in saved_groups for key in group["params"]]
    by_position = {member.position: member.param for member in members(groups)}
    numbers = iter(range(len(keys)))
    return {
        "state": {
            number: _blank(entries[key], by_position[number])
            for number, key in enumerate(keys)
            if key in entries and number in by_position
        },
        "param_groups": [
            _blank(group, None) | {"params": [next(numbers) for _ in group["params"]]} for group in saved_groups
        ],
    }


def _template(part: Mapping[Any, Any], params: Sequence[Tensor]) -> Template:
    template = Template(part)
    template.params = params
    return template


def _parts(state_dict: Mapping[str, Any]) -> list[Any]:
    return [state_dict["state"], *state_dict["param_groups"]]


def _fit(state_dict: Mapping[str, Any], outline: Mapping[str, Any]) -> None:
    """An entry that is laid out as the saved one stays, and the checkpoint is read straight into its live tensors."""
    if "param_groups" not in outline:
        return  # torch reports the missing keys
    state, saved, groups = state_dict["state"], dict(outline.get("state", {})), state_dict["param_groups"]
    params = {
        key: param
        for group in groups
        for key, param in zip_longest(group["params"], getattr(group, "params", ()))
        if key is not None
    } | dict(enumerate(getattr(state, "params", ())))
    unsaved = [key for key in params if key in state and str(key) not in saved]
    for key in (key for key in params if str(key) in saved):
        if _layout(entry := saved.pop(str(key))) != _layout(state.get(key, {})):
            state[key] = _blank(entry, params[key]) if params[key] is not None else _blank_as(entry, state.get(key, {}))
    if not any(isinstance(entry, Mapping) and "step" in entry for entry in saved.values()):
        # All saved entries have found their parameters, so the others had never had a gradient.
        state.update({key: {} for key in unsaved if params[key] is not None})
        state.update(_blank({key: saved[key] for key in saved.keys() - state.keys()}, None))  # a wrapper's own keys
    elif not any(state.values()) and all(isinstance(key, int) for key in params):
        raise ValueError(
            f"The checkpoint has state for {sorted(saved)[:3]}, and this state dict for none of them. If it was saved "
            "from get_optimizer_state_dict(model, optimizer), load it through that too."
        )
    for group, saved_group in zip(groups, outline["param_groups"] or (), strict=False):
        if _layout(saved_group) != _layout(group):
            group.clear()
            group.update(_blank(saved_group, None))


def _blank_as(outline: Mapping[str, Any], entry: Mapping[str, Any]) -> dict[str, Any]:
    """Only FSDP1 knows how it has split the entry, so further tensors are copies of one that it made."""
    made = {value.shape: value for value in entry.values() if isinstance(value, Tensor) and value.ndim}
    alike = {key: made[each.shape] for key, each in outline.items() if getattr(each, "shape", None) in made}
    if is_ours(outline) or not alike:
        return _blank(outline, None)
    rest = _blank({key: each for key, each in outline.items() if key not in alike}, None)
    return rest | {key: entry[key] if key in entry else copy.deepcopy(like) for key, like in alike.items()}


def _blank(outline: Mapping[str, Any], param: Tensor | None) -> dict[str, Any]:
    """Each rank takes its own share of an entry that splits as its parameter does, and else all of it."""
    shard = Shard.whole(()) if param is None else shard_of(param)
    tensors = [each for each in pytree.tree_leaves(dict(outline)) if isinstance(each, Tensor) and each.ndim]
    is_shared_out = shard.distributed and all(_splits_as(shard, each, outline) for each in tensors)

    def blank(tensor: Tensor) -> Tensor:
        shape = list(tensor.shape)
        if param is None or not (is_shared_out and shape):
            return torch.empty(shape, dtype=tensor.dtype, device="cpu")
        unsplit = _summed_dims(shard, tensor, outline)
        for dim, (size, whole, own) in enumerate(zip(tensor.shape, shard.shape, shard.local_shape, strict=False)):
            shape[dim] = own if size == whole else size if dim in unsplit else size // shard.splits[dim]
        return distribute(torch.empty(shape, dtype=tensor.dtype, device="cpu"), tuple(tensor.shape), param, unsplit)

    blanks: dict[str, Any] = pytree.tree_map_only(Tensor, blank, dict(outline))
    return blanks


def _splits_as(shard: Shard, tensor: Tensor, outline: Mapping[str, Any]) -> bool:
    """Whether it has values for each element, or is ours, for rows or blocks that the shards leave whole."""
    if tensor.shape[: len(shard.shape)] == shard.shape or _summed_dims(shard, tensor, outline):
        return True
    if ROWS.name in outline and (row_dims := row_dims_of(shard.shape)):
        return tensor.shape[:-1] == shard.shape[:row_dims] and all(parts == 1 for parts in shard.splits[row_dims:])
    if not (is_ours(outline) and tensor.ndim == 3 and len(tensor) == shard.shape[0]):
        return False
    block_size = outline.get("block_size")  # a folder's metadata has no values
    if not isinstance(block_size, int) or block_size < 1:
        return all(parts == 1 for parts in shard.splits[1:])
    return shard.keeps_blocks(Layout(shard.local_shape, block_size, by_row=True))


def _summed_dims(shard: Shard, tensor: Tensor, outline: Mapping[str, Any]) -> tuple[int, ...]:
    """If it is one of this parameter's factors."""
    spec = next((spec for spec in FACTORS if outline.get(spec.name) is tensor), None)
    if spec is None or (row_dims := row_dims_of(shard.shape)) is None:
        return ()
    layout = Layout(shard.shape, 1, True, row_dims)
    return spec.summed_dims(layout) if tensor.shape == spec.shape(layout) else ()


def _state_dicts_with(part: Template, value: Any, path: Path) -> Iterator[tuple[Path, Mapping[str, Any]]]:
    if isinstance(value, Mapping) and "state" in value and isinstance(value.get("param_groups"), list):
        if any(each is part for each in _parts(value)):
            yield path, value
    elif isinstance(value, Mapping):
        for key in value:
            yield from _state_dicts_with(part, value[key], (*path, str(key)))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _state_dicts_with(part, item, (*path, index))


def _outline_at(prefix: Path, metadata: Any) -> dict[str, Any]:
    """Of what a folder has under this path. A value that is no tensor is `None`."""
    outline: dict[Any, Any] = {}
    for name, path in (metadata.planner_data or {}).items():
        saved = metadata.state_dict_metadata.get(name)
        if saved is None or tuple(path[: len(prefix)]) != prefix:
            continue
        place = outline
        for key in path[len(prefix) : -1]:
            place = place.setdefault(key, {})
        is_tensor = hasattr(saved, "size")
        place[path[-1]] = torch.empty(saved.size, dtype=saved.properties.dtype, device="meta") if is_tensor else None
    return {key: _with_lists(value) for key, value in outline.items()}


def _with_lists(value: Any) -> Any:
    """In a path, an integer is a place in a list."""
    if not isinstance(value, dict):
        return value
    if all(isinstance(key, int) for key in value):
        return [_with_lists(value[key]) for key in sorted(value)]
    return {key: _with_lists(item) for key, item in value.items()}


def _layout(entry: Mapping[str, Any]) -> dict[str, object]:
    return {key: (entry[key].shape, entry[key].dtype) if isinstance(entry[key], Tensor) else None for key in entry}
