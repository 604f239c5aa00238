"""One parameter's entry in `optimizer.state` or in a checkpoint: its marks, and reading it without trusting it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanadam.checkpoint.foreign import first_moment, read_foreign
from leanadam.checkpoint.shares import share_of
from leanadam.checkpoint.sources import Source
from leanadam.checkpoint.values import OTHER_MODEL, local_part, read_step, read_tensor
from leanadam.choices import integer
from leanadam.formats import FORMATS_BY_ID
from leanadam.layout import Layout, Per, TensorSpec
from leanadam.plans import LARGEST_BLOCK, Plan
from leanadam.sharding import Shard, is_distributed
from leanadam.stored import Stored, unwrapped
from leanadam.weights import WEIGHT_MODES_BY_ID

VERSION = 1

MARKS = ("version", "format", "block_size", "weights", "stream")


def marks(stored: Stored) -> dict[str, int]:
    plan = stored.plan
    return dict(zip(MARKS, (VERSION, plan.format.id, plan.block_size, plan.weights.id, stored.stream), strict=True))


def is_ours(entry: Mapping[str, Any]) -> bool:
    return any(mark in entry for mark in MARKS)


def read_entry(entry: Any, param: Tensor, shard: Shard, seed: int, stream: int) -> Source:
    """It shares the entry's tensors. `stream` serves another library's entry, which has none."""
    if not isinstance(entry, Mapping):
        raise ValueError(f"its state is a {type(entry).__name__}, not a dict: the checkpoint is damaged")
    if shard.distributed and claimed_shape(entry, plain_only=True) == shard.shape != shard.local_shape:
        return share_of(read_entry(entry, param, Shard.whole(shard.shape), seed, stream), shard)
    if not is_ours(entry):
        return read_foreign(entry, param, shard.local_shape, stream)

    plan = _marked_plan(entry)
    expected = {"step", *MARKS, *(spec.name for spec in plan.specs)}
    if set(entry) != expected:
        raise ValueError(
            f"its state is marked state='{plan.format.name}', weights='{plan.weights.name}', which has the keys "
            f"{sorted(expected)}, but it has {sorted(map(str, entry))}. The checkpoint is damaged, or "
            "torch.distributed.checkpoint, which can't convert, loaded it into an optimizer with other options: use "
            "those that it was saved with"
        )
    layout = plan.layout(shard.shape, shard.local_shape)
    tensors = {spec.name: _read_value(unwrapped(entry[spec.name]), spec, layout, param) for spec in plan.specs}
    stream = integer("stream mark", entry["stream"], 0, 2**63 - 1)
    stored = Stored(plan, layout, tensors, seed, stream, read_step(entry["step"]), *shard.origin(layout))
    for tile in stored.tiles():
        if damage := plan.format.damage(stored.cut(tile).as_tile()):
            raise ValueError(f"{damage}: the checkpoint is damaged")
    return stored


def claimed_shape(entry: Mapping[str, Any], plain_only: bool = False) -> tuple[int, ...] | None:
    """The shape of the parameter that an entry is for. With `plain_only`, `None` if the entry is of DTensors."""
    value, width = first_moment(entry), 1
    if is_ours(entry):
        spec = next(spec for spec in _marked_plan(entry).specs if spec.per is Per.ELEMENT)
        value, width = unwrapped(entry.get(spec.name)), spec.width
    if not isinstance(value, Tensor) or value.is_nested or (plain_only and is_distributed(value)):
        return None
    return tuple(value.shape if width == 1 else value.shape[:-1])


def _marked_plan(entry: Mapping[str, Any]) -> Plan:
    version = integer("version mark", entry.get("version"), 1, 2**31)
    format_id = integer("format mark", entry.get("format"), 0, 2**31) if version <= VERSION else None
    weights_id = integer("weights mark", entry.get("weights"), 0, 2**31) if version <= VERSION else None
    if format_id not in FORMATS_BY_ID or weights_id not in WEIGHT_MODES_BY_ID:
        raise ValueError(
            f"its state (version {version}, format {entry.get('format')}, weights {entry.get('weights')}) was "
            f"written by a newer leanadam than this one, which reads version {VERSION}: upgrade leanadam"
        )
    state_format = FORMATS_BY_ID[format_id]
    block_size = integer("block_size mark", entry.get("block_size"), 1, state_format.block_size(LARGEST_BLOCK))
    if block_size not in (1, state_format.block_size(block_size)):
        raise ValueError(f"state='{state_format.name}' has no block size of {block_size}: the checkpoint is damaged")
    amsgrad = any(str(key).startswith("max_exp_avg_sq") for key in entry)
    return Plan(state_format, WEIGHT_MODES_BY_ID[weights_id], block_size, amsgrad)


def _read_value(value: Any, spec: TensorSpec, layout: Layout, param: Tensor) -> Tensor | list[Tensor]:
    if spec.per is not Per.PAGE:
        # fairseq saves 16-bit floats as fp32, which loses nothing.
        dtypes = (spec.dtype, torch.float32) if spec.dtype == torch.bfloat16 else (spec.dtype,)
        return read_tensor(spec.name, local_part(spec.name, value, param), spec.shape(layout), dtypes)
    if not isinstance(value, list | tuple) or len(value) != layout.blocks_per_row:
        raise ValueError(f"'{spec.name}' is not a list of {layout.blocks_per_row} pages: {OTHER_MODEL}")
    pages = [read_tensor(spec.name, page, None, (spec.dtype,)) for page in value]
    if any(page.ndim != 1 for page in pages):
        raise ValueError(f"a page of '{spec.name}' is not a vector: the checkpoint is damaged")
    return pages
