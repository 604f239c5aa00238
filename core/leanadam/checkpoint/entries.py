"""One parameter's entry in `optimizer.state` or in a checkpoint: its marks, and reading it without trusting it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanadam.choices import integer, number
from leanadam.formats import FORMATS_BY_ID, FP32, FP64
from leanadam.layout import Layout, Per, TensorSpec
from leanadam.plan import LARGEST_BLOCK, PARAMETER_DTYPES, Plan
from leanadam.sharding import Shard, is_distributed, local
from leanadam.stored import Stored, unwrapped
from leanadam.subclasses import is_subclass
from leanadam.weights import WEIGHT_MODES_BY_ID, WIDE

VERSION = 1

MARKS = ("version", "format", "block_size", "weights", "stream")

_FOREIGN = {
    "state1": "bitsandbytes",
    "__bnb_optimizer_quant_state__": "bitsandbytes",
    "exp_avg_scale": "fairseq, with --fp16-adam-stats",
    "momentum_buffer": "SGD or a relative of it",
    "exp_avg_sq_row": "Adafactor",
}
_OTHER_MODEL = "the checkpoint is of another model, or of these parameters in another order"
_START_AFRESH = "Load the model's weights alone to go on with fresh optimizer state"


def marks(stored: Stored) -> dict[str, int]:
    plan = stored.plan
    return dict(zip(MARKS, (VERSION, plan.format.id, plan.block_size, plan.weights.id, stored.stream), strict=True))


def read_entry(entry: Any, param: Tensor, shard: Shard, seed: int, stream: int) -> Stored:
    """The entry as stored state, sharing its tensors. `stream` serves an entry of torch's, which has none."""
    if not isinstance(entry, Mapping):
        raise ValueError(f"its state is a {type(entry).__name__}, not a dict: the checkpoint is damaged")
    ours = any(mark in entry for mark in MARKS)
    plan = _marked_plan(entry) if ours else _torch_plan(entry, param)
    expected = {"step", *(MARKS if ours else ()), *(spec.name for spec in plan.specs)}
    if set(entry) != expected:
        raise ValueError(_unexpected_keys(entry, expected, plan if ours else None))

    layout = plan.layout(shard.shape, shard.local_shape)
    tensors = {spec.name: _read_value(unwrapped(entry[spec.name]), spec, layout, param, ours) for spec in plan.specs}
    stream = integer("stream mark", entry["stream"], 0, 2**63 - 1) if ours else stream
    stored = Stored(plan, layout, tensors, seed, stream, _read_step(entry["step"]), shard.first)
    for tile in stored.tiles():
        if damage := plan.format.damage(stored.cut(tile).as_tile()):
            raise ValueError(f"{damage}: the checkpoint is damaged")
    return stored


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


def _torch_plan(entry: Mapping[str, Any], param: Tensor) -> Plan:
    return Plan(FP64 if param.dtype == torch.float64 else FP32, WIDE, 1, "max_exp_avg_sq" in entry)


def _unexpected_keys(entry: Mapping[str, Any], expected: set[str], plan: Plan | None) -> str:
    keys = sorted(map(str, entry))
    if plan:
        return (
            f"its state is marked state='{plan.format.name}', weights='{plan.weights.name}', which has the keys "
            f"{sorted(expected)}, but it has {keys}. The checkpoint is damaged, or torch.distributed.checkpoint, "
            "which can't convert, loaded it into an optimizer with other options: use those that it was saved with"
        )
    source = next((name for key, name in _FOREIGN.items() if key in entry), "neither leanadam nor torch's Adam")
    return f"its state, with the keys {keys}, was written by {source}, and can't be read. {_START_AFRESH}"


def _read_step(step: Any) -> int:
    count = number("step", local(step) if isinstance(step, Tensor) else step, below=2.0**53)
    if not count.is_integer():
        raise ValueError(f"Invalid step: {count}. It must be a whole number")
    return int(count)


def _read_value(value: Any, spec: TensorSpec, layout: Layout, param: Tensor, ours: bool) -> Tensor | list[Tensor]:
    if spec.per is not Per.PAGE:
        return _read_tensor(value, spec, spec.shape(layout), param, ours)
    if not isinstance(value, list | tuple) or len(value) != layout.blocks_per_row:
        raise ValueError(f"'{spec.name}' is not a list of {layout.blocks_per_row} pages: {_OTHER_MODEL}")
    return [_read_tensor(page, spec, None, param, ours) for page in value]


def _read_tensor(value: Any, spec: TensorSpec, shape: tuple[int, ...] | None, param: Tensor, ours: bool) -> Tensor:
    """A `shape` of `None` admits a vector of any length."""
    if not isinstance(value, Tensor):
        raise ValueError(f"'{spec.name}' is a {type(value).__name__}, not a tensor: the checkpoint is damaged")
    if is_distributed(value) and not is_distributed(param):
        raise ValueError(f"'{spec.name}' is sharded and the parameter is not: use torch.distributed.checkpoint")
    tensor = local(value, like=param).detach()
    if is_subclass(tensor) or tensor.layout != torch.strided or tensor.is_meta:
        kind = type(tensor).__name__ if is_subclass(tensor) else "sparse or meta tensor"
        raise ValueError(f"'{spec.name}' is a {kind}, which can't be read. {_START_AFRESH}")
    shape = (tensor.numel(),) if shape is None else shape
    if tensor.shape != shape:
        raise ValueError(f"'{spec.name}' has shape {tuple(tensor.shape)}, not {shape}: {_OTHER_MODEL}")
    # torch keeps moments in the parameter's dtype, and fairseq saves 16-bit floats as fp32. Both lose nothing.
    if ours:
        readable = tensor.dtype == spec.dtype or (tensor.dtype, spec.dtype) == (torch.float32, torch.bfloat16)
    else:
        readable = tensor.dtype in PARAMETER_DTYPES
    if not readable:
        raise ValueError(
            f"'{spec.name}' is {tensor.dtype}, not {spec.dtype}: something cast the state on its way here, as "
            "torch.distributed.checkpoint does if the optimizer's `state` is not the one that was saved"
        )
    return tensor
