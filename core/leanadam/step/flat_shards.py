"""Steps under FSDP1. A rank may hold nothing of a parameter, so all are judged, and every rank comes to one verdict."""

from __future__ import annotations

from typing import Any

import torch

from leanadam.options.groups import Groups, rule_of
from leanadam.options.keywords import Settings
from leanadam.tensors.flat import is_flattened, shard_count

_FSDP2 = "FSDP2, which is torch.distributed.fsdp.fully_shard, or fsdp_version=2 in accelerate and the HF Trainer"


def refuse_under_fsdp1(groups: Groups, settings: Settings) -> None:
    for group in (group for group in groups if any(map(is_flattened, group["params"]))):
        if (rule := rule_of(group)).needs_whole_tensors:
            raise RuntimeError(f"The '{rule.name}' rule needs whole tensors, and FSDP1 flattens them: use {_FSDP2}.")
        if settings["gradients"] != "keep":
            raise RuntimeError(
                f"gradients='{settings['gradients']}' would take gradients before FSDP1 has averaged them: use "
                f"gradients='keep', or {_FSDP2}."
            )


def ranks_for_norm(groups: Groups) -> Any:
    """The process group over which FSDP1 has split the gradients, or `None` if it hasn't."""
    params = [param for group in groups for param in group["params"] if param.requires_grad]
    if not any(map(is_flattened, params)) or (ranks := torch.distributed.get_world_size()) == 1:
        return None
    if all(shard_count(param) == ranks for param in params):
        return torch.distributed.group.WORLD
    # Under NO_SHARD parameters keep their shapes, and the vectors among them are biases and norms.
    widest = max((max(param.shape) for param in params if is_flattened(param) and param.ndim > 1), default=0)
    if all(shard_count(param) == 1 or (shard_count(param) is None and 0 < len(param) <= widest) for param in params):
        return None
    raise RuntimeError(
        "The gradient norm needs the ranks that FSDP1 splits the parameters over, and these parameters don't tell. "
        "Give the optimizer process_group=model.process_group. If FSDP1 ignores some trainable parameters, or shards "
        "them in another way, clip with the model's clip_grad_norm_ instead."
    )
