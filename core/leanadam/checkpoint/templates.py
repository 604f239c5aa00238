"""State dicts for `torch.distributed.checkpoint` to fill.

It loads into the keys, shapes and dtypes of a state dict that it is given, and passes over the rest. So for a load to
convert, that template must be laid out as the checkpoint is, and not as the live state is. An *outline* is a saved
entry or group with its tensors on the meta device.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from leanadam.checkpoint.entries import is_ours
from leanadam.options.groups import Groups, members
from leanadam.state.callers import load_being_planned
from leanadam.tensors.layout import Layout
from leanadam.tensors.shards import Shard, distribute, shard_of

Path = tuple[str | int, ...]


class Template(dict[str, Any]):
    """An entry or a group. When `dcp.load` comes to list it, it takes the checkpoint's layout if that is another."""

    param: Tensor | None = None
    _fitted_to: object = None

    def items(self) -> Any:
        state_dict, metadata = load_being_planned()
        if metadata is not None and metadata is not self._fitted_to:
            found = dict(_templates_in(state_dict, ()))
            for path, outline in _outlines(metadata, found).items():
                found[path].fit(outline)
            for template in found.values():
                template._fitted_to = metadata
        return super().items()

    def fit(self, outline: Mapping[str, Any]) -> None:
        """If they are alike, the checkpoint is read straight into the live tensors, at no cost in memory."""
        if _layout(outline) != _layout(self):
            self.clear()
            self.update(_blank(outline, self.param))

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(super().items())  # `weights_only=True` refuses a call of dict


pytree.register_pytree_node(  # or tree_map would take it for a leaf
    Template,
    lambda template: (list(template.values()), list(template)),
    lambda values, keys: dict(zip(keys, values, strict=True)),
)


def as_templates(state_dict: dict[str, Any], groups: Groups) -> dict[str, Any]:
    """A trainable parameter that has no state yet gets an empty entry, to take whatever was saved for it."""
    state = dict(state_dict["state"])
    for member in members(groups):
        if isinstance(entry := state.get(member.position, {} if member.param.requires_grad else None), dict):
            state[member.position] = template = Template(entry)
            template.param = member.param
    return {"state": state, "param_groups": list(map(Template, state_dict["param_groups"]))}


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


def _blank(outline: Mapping[str, Any], param: Tensor | None) -> dict[str, Any]:
    """Each rank takes its own share of an entry that splits as its parameter does, and else all of it."""
    shard = Shard.whole(()) if param is None else shard_of(param)
    tensors = [each for each in pytree.tree_leaves(dict(outline)) if isinstance(each, Tensor) and each.ndim]
    is_shared_out = shard.distributed and all(_splits_as(shard, each, outline) for each in tensors)

    def blank(tensor: Tensor) -> Tensor:
        shape = list(tensor.shape)
        if param is None or not (is_shared_out and shape):
            return torch.empty(shape, dtype=tensor.dtype, device="cpu")
        for dim, (size, whole, own) in enumerate(zip(tensor.shape, shard.shape, shard.local_shape, strict=False)):
            shape[dim] = own if size == whole else size // shard.splits[dim]
        return distribute(torch.empty(shape, dtype=tensor.dtype, device="cpu"), tuple(tensor.shape), param)

    blanks: dict[str, Any] = pytree.tree_map_only(Tensor, blank, dict(outline))
    return blanks


def _splits_as(shard: Shard, tensor: Tensor, outline: Mapping[str, Any]) -> bool:
    """Whether it has values for each element, or is our scales for blocks that the shards leave whole."""
    if tensor.shape[: len(shard.shape)] == shard.shape:
        return True
    if not (is_ours(outline) and tensor.ndim == 3 and len(tensor) == shard.shape[0]):
        return False
    block_size = outline.get("block_size")  # a folder's metadata has no values
    if not isinstance(block_size, int) or block_size < 1:
        return all(parts == 1 for parts in shard.splits[1:])
    return shard.keeps_blocks(Layout(shard.local_shape, block_size, by_row=True))


def _templates_in(value: Any, path: Path) -> Iterator[tuple[Path, Template]]:
    if isinstance(value, Template):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _templates_in(item, (*path, str(key)))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _templates_in(item, (*path, index))


def _outlines(metadata: Any, wanted: Mapping[Path, object]) -> dict[Path, dict[str, Any]]:
    """Of what a folder has at these paths. A value that is no tensor is `None`."""
    outlines: dict[Path, dict[Any, Any]] = {}
    for name, path in (metadata.planner_data or {}).items():
        length = next((length for length in range(len(path)) if tuple(path[:length]) in wanted), None)
        if length is None or (saved := metadata.state_dict_metadata.get(name)) is None:
            continue
        place = outlines.setdefault(tuple(path[:length]), {})
        for key in path[length:-1]:
            place = place.setdefault(key, {})
        is_tensor = hasattr(saved, "size")
        place[path[-1]] = torch.empty(saved.size, dtype=saved.properties.dtype, device="meta") if is_tensor else None
    return {path: _with_lists(outline) for path, outline in outlines.items()}


def _with_lists(value: Any) -> Any:
    """In a path, an integer is a place in a list."""
    if not isinstance(value, dict):
        return value
    if all(isinstance(key, int) for key in value):
        return [_with_lists(value[key]) for key in sorted(value)]
    return {key: _with_lists(item) for key, item in value.items()}


def _layout(entry: Mapping[str, Any]) -> dict[str, object]:
    return {key: (entry[key].shape, entry[key].dtype) if isinstance(entry[key], Tensor) else None for key in entry}
