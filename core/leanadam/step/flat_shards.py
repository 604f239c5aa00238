"""Steps under FSDP1. A rank may hold nothing of a parameter, so all are judged, and every rank comes to one verdict."""

from __future__ import annotations

from typing import Any

import torch

from leanadam.options.groups import Groups, rule_of
from leanadam.options.keywords import Settings
from leanadam.tensors.flat import has_copies, is_flattened, is_split, is_split_over
from leanadam.tensors.shards import mesh_shares_ranks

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


def ranks_for_norm(groups: Groups, given: Any) -> Any:
    """The process group to take the gradient norm over, or `None`. The one that is `given` must hold no copies."""
    params = [param for group in groups for param in group["params"] if param.requires_grad]
    if given is not None and mesh_shares_ranks(params, given):
        raise RuntimeError(
            "The gradient norm of DTensors is taken over their mesh already, so process_group would count each "
            "gradient several times. Leave process_group out, or give only the ranks of a pipeline's stages."
        )
    if not any(map(is_flattened, params)) or (ranks := torch.distributed.get_world_size(given)) == 1:
        return given
    if not is_split(params):
        if given is None:
            return None
        raise RuntimeError(
            "Under FSDP1's NO_SHARD every rank has the whole gradient, so process_group would count it "
            f"{ranks} times in the norm. Leave process_group out."
        )
    fits = [is_split_over(ranks, param) for param in params]
    if all(fits) or (given is not None and False not in fits and not has_copies(params, given)):
        return given or torch.distributed.group.WORLD
    raise RuntimeError(
        "The gradient norm needs the ranks that FSDP1 splits the parameters over, and none with a copy. Give the "
        "optimizer process_group=model.process_group. If FSDP1 ignores some trainable parameters, or shards them in "
        "another way or not at all, clip with the model's clip_grad_norm_ instead."
    )
