"""One configuration's memory. The optimizer's part comes from the declarations that it allocates by."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch

from leanadam.checkpoint.entries import read_if_saved
from leanadam.formats.coding import choose_coding
from leanadam.formats.stored import Stored
from leanadam.options.groups import completed, read_group
from leanadam.options.settings import read_settings
from leanadam.planner.models import Model, Weight
from leanadam.planner.report import Estimate
from leanadam.step.memory import bytes_by_tier, forecast_buffer_bytes
from leanadam.step.stepper import Stepper
from leanadam.tensors.shards import Shard

_GPU = torch.device("cuda")
_RUNTIME_DEVICE_BYTES, _RUNTIME_HOST_BYTES = 10**9, 4 * 10**9  # of a process, before it holds any tensor

_ON_HOST = {"state": "int8", "weights": "stochastic", "placement": "cpu"}
_ON_DISK = {"placement": "disk", "offload_dir": "offload"}
CONFIGURATIONS: tuple[dict[str, str], ...] = (
    {"state": "fp32"},
    {"state": "int8"},
    {"state": "fp32", "placement": "swap"},
    {"state": "int8", "placement": "swap"},
    {"state": "int4"},
    {"state": "fp32", "weights": "exact", "placement": "cpu"},
    _ON_HOST,
    {"state": "fp32", "weights": "exact", "placement": "cpu", "gradients": "offload"},
    {**_ON_HOST, "gradients": "offload"},
    {**_ON_HOST, "gradients": "offload", "accumulate_in": "bf16"},
    {"state": "int8", **_ON_DISK, "gradients": "offload", "accumulate_in": "bf16"},
    {"state": "int8", "gradients": "release"},
    {"state": "int4", "gradients": "release"},
    {**_ON_HOST, "gradients": "release"},
    {"state": "int8", **_ON_DISK, "gradients": "release"},
)
"""In the order to try them: first what costs the least in time and in fidelity, and last what can't clip."""


class Job(NamedTuple):
    model: Model
    gpu: int
    ram: int
    gpus: int
    tokens: int
    checkpointing: bool


def estimate(job: Job, options: dict[str, str]) -> Estimate:
    """Device figures are for one GPU, and the others for the machine."""
    shards = [weight.on_first_of(job.gpus) for weight in job.model.weights]
    optimizer = optimizer_bytes(job.model.weights, job.gpus, options)
    sizes = [weight.size * weight.dtype.itemsize for weight in job.model.weights if weight.trains]
    if "gradients" in options:
        gradients = min(2 * max(sizes), sum(sizes))
    else:
        gradients = sum(shard.size * shard.dtype.itemsize for shard in shards if shard.trains)
    weights = sum(shard.size * shard.dtype.itemsize for shard in shards)
    if job.gpus > 1:  # FSDP2 holds two layers whole, and the embeddings, and one layer's whole gradients
        layer = sum(weight.size * weight.dtype.itemsize for weight in job.model.weights) // job.model.layers
        weights, gradients = weights + 2 * layer + 2 * max(sizes), gradients + layer
    activations = _activation_bytes(job)
    device = weights + gradients + optimizer["device"] + activations + _RUNTIME_DEVICE_BYTES
    host = job.gpus * (optimizer["host"] + _RUNTIME_HOST_BYTES)
    return Estimate(
        options=dict(options),
        fits=device <= job.gpu and host <= job.ram,
        device_bytes=device,
        host_bytes=host,
        disk_bytes=job.gpus * optimizer["disk"],
        weight_bytes=weights,
        gradient_bytes=gradients,
        estimated_activation_bytes=activations,
        optimizer_device_bytes=optimizer["device"],
        optimizer_host_bytes=job.gpus * optimizer["host"],
    )


def optimizer_bytes(weights: tuple[Weight, ...], ranks: int, options: dict[str, str]) -> Counter[str]:
    """By tier, as the first rank's `memory()` will give them."""
    stepper = Stepper(read_settings({**options, "backend": "torch"}), read_if_saved)
    storage, states = read_group(completed({}, options)).storage, []
    for weight in (weight for weight in weights if weight.trains):
        coding = choose_coding(storage, weight.shape, weight.dtype, stepper.placement.automatic_weights)
        shard = Shard.whole(weight.shape)._replace(local_shape=weight.on_first_of(ranks).shape)
        states.append(Stored.empty(coding, shard, _GPU, weight.dtype))
    tiers = forecast_buffer_bytes(stepper, states)
    tiers["host"] += stepper.gradients.forecast_bytes(states)
    for state in states:
        tiers.update(bytes_by_tier(state, stepper.placement))
    return tiers


def _activation_bytes(job: Job) -> int:
    """17 values for each token, layer and unit of width, with fused attention (Korthikanti et al., 2022).

    The loss takes the logits, and two copies of them in fp32.
    """
    model = job.model
    itemsize = max(model.weights, key=lambda weight: weight.size).dtype.itemsize
    values = model.layers + 2 * 17 if job.checkpointing else 17 * (model.layers + 1)
    return job.tokens * (values * model.width * itemsize + model.vocabulary * (itemsize + 8))
