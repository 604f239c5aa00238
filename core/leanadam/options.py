"""A parameter group's options, read and checked. Schedulers write to groups, so this happens at every step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from typing import Any, Literal, NamedTuple

from torch import Tensor

from leanadam.choices import flag, integer, number, one_of
from leanadam.formats import FORMATS
from leanadam.placement import Settings
from leanadam.plans import LARGEST_BLOCK, SMALLEST_BLOCK, Storage
from leanadam.rules import RULES, Hyperparameters
from leanadam.weights import WEIGHT_MODES

StateName = Literal["fp32", "bf16", "fp16", "int8", "fp8", "int4", "lossless", "lossless_bf16"]
WeightsName = Literal["auto", "nearest", "stochastic", "kahan", "residual", "exact"]

GROUP_KEYS = (*Hyperparameters._fields, "state", "weights", "block_size", "seed")
"""The same for every variant, and never added to: `torch.distributed.checkpoint` needs each key to be in the file."""

NOT_PER_GROUP = {
    **dict.fromkeys(
        ("max_grad_norm", "backend", "gradients", "accumulate_in", "state_overrides", *Settings._fields),
        "pass it to the optimizer",
    ),
    "use_fp16_stats": "give the group 'state'",
    "bf16_stochastic_round": "give the group 'weights'",
    "kahan_sum": "give the group 'weights'",
    "use_state_dtype": "give the group 'state'",
    "correct_bias": "give the group 'bias_correction'",
}


class GroupOptions(NamedTuple):
    hyperparameters: Hyperparameters
    storage: Storage
    seed: int


def refuse_misplaced(group: Mapping[str, Any]) -> None:
    for key, remedy in NOT_PER_GROUP.items():
        if key in group:
            raise ValueError(f"'{key}' is not an option of a parameter group: {remedy}.")


def read_group(group: Mapping[str, Any]) -> GroupOptions:
    refuse_unsupported(group.get("capturable"), group.get("differentiable"))

    hyperparameters = Hyperparameters(
        # A schedule that ends at zero may round to just under it, which must not stop a run.
        lr=number("learning rate", group["lr"], least=-math.inf),
        betas=_betas(group["betas"]),
        eps=number("epsilon value", group["eps"]),
        weight_decay=number("weight_decay value", group["weight_decay"]),
        amsgrad=flag("amsgrad", group["amsgrad"]),
        maximize=flag("maximize", group["maximize"]),
        decoupled_weight_decay=flag("decoupled_weight_decay", group["decoupled_weight_decay"]),
        bias_correction=flag("bias_correction", group["bias_correction"]),
        rule=one_of("rule", group["rule"], RULES),
    )
    storage = Storage(
        format=FORMATS[one_of("state", group["state"], FORMATS)],
        weights=WEIGHT_MODES.get(one_of("weights", group["weights"], ("auto", *WEIGHT_MODES))),
        block_size=_block_size(group["block_size"]),
        amsgrad=hyperparameters.amsgrad,
    )
    storage.format.refuse(hyperparameters.betas[0])
    return GroupOptions(hyperparameters, storage, integer("seed", group["seed"], 0, 2**63 - 1))


def tidy_group(group: dict[str, Any], new: bool = True) -> None:
    """Checks a group, and rewrites its options as the primitives that `weights_only=True` can load."""
    hyperparameters, storage, seed = read_group(group)
    if new:
        number("learning rate", group["lr"])
    keeps_lr = isinstance(group["lr"], Tensor)  # a scheduler updates a tensor in place
    group.update(
        hyperparameters._replace(lr=group["lr"] if keeps_lr else hyperparameters.lr)._asdict(),
        state=storage.format.name,
        weights=storage.weights.name if storage.weights else "auto",
        block_size=storage.block_size,
        seed=seed,
    )


def refuse_unsupported(capturable: object, differentiable: object) -> None:
    if capturable:
        raise ValueError("capturable=True is not supported: call step() outside the captured graph.")
    if differentiable:
        raise ValueError("differentiable=True is not supported: use torch.optim to differentiate through a step.")


def _betas(betas: Any) -> tuple[float, float]:
    if (
        isinstance(betas, str | Mapping | Set)
        or not hasattr(betas, "__len__")
        or getattr(betas, "ndim", 1) != 1
        or len(betas) != 2
    ):
        raise ValueError(f"Invalid betas: {betas!r}. Give two numbers, such as (0.9, 0.999).")
    return (
        number("beta parameter at index 0", betas[0], below=1.0),
        number("beta parameter at index 1", betas[1], below=1.0),
    )


def _block_size(value: Any) -> int | None:
    if value is None:
        return None
    size = integer("block_size", value, SMALLEST_BLOCK, LARGEST_BLOCK)
    if size % SMALLEST_BLOCK:
        raise ValueError(f"Invalid block_size: {size}. It must be a multiple of {SMALLEST_BLOCK}.")
    return size
