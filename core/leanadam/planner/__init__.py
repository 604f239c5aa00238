"""Says which configurations fit a machine. It reads shapes only, so the model may be on the meta device."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from leanadam.config import VARIANTS
from leanadam.options.checks import integer, one_of
from leanadam.options.text import parse_size
from leanadam.planner.estimates import Job, configurations_for, estimate
from leanadam.planner.models import Model
from leanadam.planner.report import PlanReport

OPTIMIZERS = tuple(name for name in VARIANTS if name.startswith("lean_"))
"""The variants that fix no option, and so take every configuration."""


def plan(
    module: nn.Module,
    gpu: int | str,
    ram: int | str,
    *,
    gpus: int = 1,
    batch_size: int = 1,
    sequence_length: int = 2048,
    activation_checkpointing: bool = True,
    dtype: torch.dtype | None = None,
    optimizer: str = "lean_adamw",
) -> PlanReport:
    """A printable report of the memory and the added time of each sensible configuration, and which of them fit.

    Args:
        gpu: The memory of one GPU, in bytes or as text such as `"24GB"`.
        ram: The host's memory, which all the GPUs share.
        gpus: More than one means FSDP2, on one machine.
        batch_size: Of a micro-batch on one GPU. This and the next two serve the estimate of activations.
        dtype: That the weights will be trained in. `None` is each parameter's own.
        optimizer: The rule's name in the frameworks, which starts with `lean_`.
    """
    if not isinstance(module, nn.Module):
        raise ValueError(f"plan() takes a torch.nn.Module, not a {type(module).__name__}. `leanadam plan` takes names.")
    model = Model.of(module, dtype)
    return plan_model(model, gpu, ram, gpus, batch_size, sequence_length, activation_checkpointing, optimizer)


def plan_model(
    model: Model,
    gpu: int | str,
    ram: int | str,
    gpus: int,
    batch_size: int,
    sequence_length: int,
    activation_checkpointing: bool,
    optimizer: str,
) -> PlanReport:
    """`plan`, for a model that need not have been built."""
    counts = {"gpus": gpus, "batch_size": batch_size, "sequence_length": sequence_length}
    gpus, batch_size, sequence_length = (integer(name, count, 1, 2**31) for name, count in counts.items())
    job = Job(
        model,
        _size("gpu", gpu),
        _size("ram", ram),
        gpus,
        batch_size * sequence_length,
        activation_checkpointing,
        one_of("optimizer", optimizer, OPTIMIZERS),
    )
    rows = [estimate(job, options) for options in configurations_for(job.optimizer)]
    rows.sort(key=lambda row: (row.options.get("gradients") == "release", row.estimated_added_seconds))
    return PlanReport(
        job.model.parameters,
        job.model.trainable,
        job.gpu,
        job.ram,
        gpus,
        batch_size,
        sequence_length,
        activation_checkpointing,
        tuple(rows),
    )


def _size(option: str, value: Any) -> int:
    size = parse_size(value) if isinstance(value, str) else value
    if not isinstance(size, int | float) or not 10**6 <= size < 2**60:
        raise ValueError(f"Invalid {option}: {value!r}. Give a size with its unit, such as '24GB' or '80GiB'.")
    return int(size)
