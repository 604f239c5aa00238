"""Says which configurations fit a machine. It reads shapes only, so the model may be on the meta device."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import torch
from torch import nn

from leanadam.config import VARIANTS
from leanadam.options.checks import flag, integer, one_of
from leanadam.planner.estimates import Job, configurations_for, estimate
from leanadam.planner.lora import ALL_LINEAR, read_modules, with_lora
from leanadam.planner.machine import read_gpu, read_ram
from leanadam.planner.models import Model
from leanadam.planner.report import PlanReport

OPTIMIZERS = tuple(name for name in VARIANTS if name.startswith("lean_") or name == "adamw_factored")
"""The variants that fix no option, and so take every configuration."""


def plan(
    module: nn.Module,
    gpu: int | str | None = None,
    ram: int | str | None = None,
    *,
    gpus: int = 1,
    batch_size: int = 1,
    sequence_length: int = 2048,
    activation_checkpointing: bool = True,
    dtype: torch.dtype | None = None,
    optimizer: str = "lean_adamw",
    lora_rank: int | None = None,
    lora_modules: str | Iterable[str] = ALL_LINEAR,
    qlora: bool = False,
) -> PlanReport:
    """Returns a printable report of each sensible configuration's memory and added time, and of which ones fit.

    Args:
        gpu: One GPU's name, such as `"RTX 4090"`, or its memory, in bytes or as `"24GB"`. `None` is this machine's.
        ram: The host's memory, which all the GPUs share. `None` is this machine's.
        gpus: More than one means FSDP2, on one machine.
        batch_size: The samples in a micro-batch on one GPU, for the estimate of activations.
        sequence_length: The tokens in a sample, for the same estimate.
        activation_checkpointing: Whether that estimate assumes checkpointing.
        dtype: The dtype that the weights will be trained in. `None` is each parameter's own.
        optimizer: The rule's name in the frameworks: one that starts with `lean_`, or `adamw_factored`.
        lora_rank: Freezes the model, and trains LoRA adapters of this rank. Leave it out for a model that has them.
        lora_modules: The modules that get adapters, as in peft's `target_modules`.
        qlora: Holds the frozen model in bitsandbytes' 4 bits, with double quantization.
    """
    if not isinstance(module, nn.Module):
        raise ValueError(f"plan() takes a torch.nn.Module, not a {type(module).__name__}. `leanadam plan` takes names.")
    return plan_model(
        Model.of(module, dtype),
        gpu,
        ram,
        gpus=gpus,
        batch_size=batch_size,
        sequence_length=sequence_length,
        activation_checkpointing=activation_checkpointing,
        optimizer=optimizer,
        lora_rank=lora_rank,
        lora_modules=lora_modules,
        qlora=qlora,
    )


def plan_model(
    model: Model,
    gpu: int | str | None,
    ram: int | str | None,
    *,
    gpus: int,
    batch_size: int,
    sequence_length: int,
    activation_checkpointing: bool,
    optimizer: str,
    lora_rank: int | None,
    lora_modules: str | Iterable[str],
    qlora: bool,
) -> PlanReport:
    """`plan`, for a model that need not have been built."""
    counts = {"gpus": gpus, "batch_size": batch_size, "sequence_length": sequence_length}
    gpus, batch_size, sequence_length = (integer(name, count, 1, 2**31) for name, count in counts.items())
    modules, qlora = read_modules(lora_modules), flag("qlora", qlora)
    if lora_rank is not None:
        model = with_lora(model, lora_rank := integer("lora_rank", lora_rank, 1, 2**16), modules, qlora)
    elif qlora or modules != (ALL_LINEAR,):
        raise ValueError(f"{'qlora' if qlora else 'lora_modules'} needs lora_rank too, as in --lora-rank 16.")
    if not model.trainable:
        raise ValueError("The model has no parameter that requires a gradient.")
    card = read_gpu(gpu, gpus)
    job = Job(
        model,
        card.usable_bytes,
        read_ram(ram),
        gpus,
        batch_size * sequence_length,
        activation_checkpointing,
        one_of("optimizer", optimizer, OPTIMIZERS),
    )
    refused = ("disk",) if ram is None and sys.platform == "win32" else ()
    rows = [estimate(job, each) for each in configurations_for(job) if each.get("placement") not in refused]
    rows.sort(key=lambda row: (row.options.get("gradients") == "release", row.estimated_added_seconds))
    return PlanReport(
        model.parameters,
        model.trainable,
        job.gpu,
        job.ram,
        gpus,
        batch_size,
        sequence_length,
        activation_checkpointing,
        tuple(rows),
        gpu_name=card.name,
        from_this_machine=tuple(name for name, given in (("gpu", gpu), ("ram", ram)) if given is None),
        lora_rank=lora_rank,
        lora_modules=modules if lora_rank else (),
        qlora=qlora,
    )
