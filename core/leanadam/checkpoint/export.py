"""Entries as they go into a checkpoint: plain tensors and integers, or DTensors where the parameter is one."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from leanadam.checkpoint.convert import spread
from leanadam.checkpoint.entries import marks
from leanadam.sharding import Shard, distribute
from leanadam.stored import Stored


def export_entry(stored: Stored, param: Tensor, shard: Shard, step: Tensor, for_dcp: bool) -> dict[str, Any]:
    """Shares the live tensors, as torch's `state_dict` does, unless their blocks can't be sharded as the parameter is.

    `torch.distributed.checkpoint` needs the same shapes from every run, sharded or not, whereas `torch.save` is best
    given the compact ones.
    """
    if not shard.keeps_blocks(stored.layout) and (shard.distributed or for_dcp):
        stored = spread(stored)
    whole = stored.plan.layout(shard.shape, shard.shape)
    tensors = {spec.name: distribute(stored.tensors[spec.name], spec.shape(whole), param) for spec in stored.plan.specs}
    return {"step": step, **tensors, **marks(stored)}


def decoded(stored: Stored, param: Tensor, shard: Shard, count: int, device: torch.device) -> list[Tensor]:
    """The first `count` moments, in the parameter's shape."""
    dtype = torch.float64 if param.dtype == torch.float64 else torch.float32
    outputs = [torch.empty(shard.local_shape, dtype=dtype, device=device) for _ in range(count)]
    for tile in stored.tiles():
        for output, moment in zip(outputs, stored.cut(tile).decode().present(), strict=False):
            output.view(-1)[tile.start : tile.stop] = moment
    return [distribute(output, shard.shape, param) for output in outputs]


def torch_group(group: dict[str, Any]) -> dict[str, Any]:
    """A parameter group with the keys of torch's Adam, and any that a scheduler or the user added."""
    if group.get("rule", "adam") != "adam" or not group.get("bias_correction", True):
        warnings.warn(
            "torch's Adam has neither the RMS-scaled rule nor bias_correction=False: it will take other steps.",
            RuntimeWarning,
            stacklevel=2,
        )
    ours = ("bias_correction", "rule", "state", "weights", "block_size", "seed")
    kept = {key: value for key, value in group.items() if key not in ours}
    return {**kept, "foreach": None, "fused": None, "capturable": False, "differentiable": False}
