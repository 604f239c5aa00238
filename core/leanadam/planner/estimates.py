"""One configuration's memory. The optimizer's part comes from the declarations that it allocates by."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from leanadam.checkpoint.entries import read_if_saved
from leanadam.config import VARIANTS, Config
from leanadam.formats import FORMATS
from leanadam.formats.coding import choose_coding
from leanadam.formats.stored import Stored
from leanadam.grouping import Kind
from leanadam.options.groups import GROUP_KEYS, GroupOptions, completed, read_group
from leanadam.options.settings import read_settings
from leanadam.placement.ring import DEFAULT_BUFFER_BYTES
from leanadam.planner.models import Model, Weight
from leanadam.planner.report import Estimate
from leanadam.planner.times import Volumes, added_seconds
from leanadam.rules import RULES, Rule
from leanadam.rules.transform import TransformedRule
from leanadam.state.vocabulary import vocabulary_matrices
from leanadam.step.memory import bytes_by_tier, forecast_buffer_bytes, scratch_bytes
from leanadam.step.reduce import reduction_scratch_bytes
from leanadam.step.stepper import Stepper
from leanadam.step.transform import transform_scratch_bytes
from leanadam.tensors.shards import Shard

_GPU = torch.device("cuda")
_RUNTIME_DEVICE_BYTES, _RUNTIME_HOST_BYTES = 10**9, 4 * 10**9  # of a process, before it holds any tensor
_FILLS_BUFFERS = 10**10  # elements

_SWAPPED = {"state": "int8", "placement": "swap"}
_ON_HOST = {"state": "int8", "weights": "stochastic", "placement": "cpu"}
_ON_DISK = {"placement": "disk", "offload_dir": "offload"}
CONFIGURATIONS: tuple[dict[str, str], ...] = (
    {"state": "fp32"},
    {"state": "int8"},
    {"state": "fp32", "placement": "swap"},
    _SWAPPED,
    {"state": "int4"},
    {"state": "fp32", "weights": "exact", "placement": "cpu"},
    _ON_HOST,
    {"state": "fp32", "weights": "exact", "placement": "cpu", "gradients": "offload"},
    {**_SWAPPED, "gradients": "offload"},
    {**_SWAPPED, "gradients": "offload", "accumulate_in": "bf16"},
    {**_ON_HOST, "gradients": "offload"},
    {**_ON_HOST, "gradients": "offload", "accumulate_in": "bf16"},
    {"state": "int8", **_ON_DISK, "gradients": "offload", "accumulate_in": "bf16"},
    {"state": "int8", "gradients": "release"},
    {"state": "int4", "gradients": "release"},
    {**_SWAPPED, "gradients": "release"},
    {**_ON_HOST, "gradients": "release"},
    {"state": "int8", **_ON_DISK, "gradients": "release"},
)
"""Of two that take the same time, the one that keeps more precision comes first."""


class Job(NamedTuple):
    model: Model
    gpu: int
    ram: int
    gpus: int
    tokens: int
    checkpointing: bool
    optimizer: str


def configurations_for(job: Job) -> list[dict[str, str]]:
    """Those whose format can hold the variant's state. Ranks can't share out a transform under release."""
    rule = _rule_of(job.optimizer)
    refused = ("release",) if job.gpus > 1 and isinstance(rule, TransformedRule) else ()
    held = (options for options in CONFIGURATIONS if type(rule.buffers[0]) in FORMATS[options["state"]].ids)
    return [options for options in held if options.get("gradients") not in refused]


def estimate(job: Job, options: dict[str, str]) -> Estimate:
    """Device figures are for one GPU, and the others for the machine."""
    counts = Counter(job.model.weights)  # layers repeat, so there are few distinct tensors
    trained = Counter({weight: count for weight, count in counts.items() if weight.trains})
    largest = max(weight.nbytes for weight in trained)
    optimizer = optimizer_bytes(job.model.weights, job.gpus, options, job.optimizer)
    weights = _shard_bytes(counts, job.gpus)
    gradients = (
        min(2 * largest, _shard_bytes(trained, 1)) if "gradients" in options else _shard_bytes(trained, job.gpus)
    )
    if options.get("gradients") == "offload":  # for those that are on their way to the host
        gradients += min(DEFAULT_BUFFER_BYTES, largest)
    if job.gpus > 1:  # FSDP2 holds two layers whole, and the embeddings, and one layer's whole gradients
        layer = _shard_bytes(counts, 1) // job.model.layers
        weights += 2 * layer + 2 * max(weight.nbytes for weight in counts)
        gradients += _shard_bytes(trained, 1) // job.model.layers
    # bitsandbytes expands each 4-bit matrix for the time of a product.
    expanded = max((weight.size * weight.dtype.itemsize for weight in counts if weight.scales), default=0)
    activations = _activation_bytes(job)
    device = (
        weights
        + expanded
        + gradients
        + optimizer["device"]
        + optimizer["transform"]
        + optimizer["reduction"]
        + activations
        + _RUNTIME_DEVICE_BYTES
    )
    host = job.gpus * (optimizer["host"] + _RUNTIME_HOST_BYTES)
    passes = 1 + job.checkpointing  # through a frozen weight. A trained one takes another, for its gradient
    volumes = Volumes(
        state=optimizer["offloaded state"] if "placement" in options else 0,
        weights=_shard_bytes(trained, job.gpus),
        largest_share=largest / _shard_bytes(trained, 1),
        backward_operations=2 * job.tokens * sum(n * each.size * (passes + each.trains) for each, n in counts.items()),
        gpus=job.gpus,
        passes=2 if optimizer["transform"] else 1,
    )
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
        optimizer=job.optimizer,
        scratch_bytes=optimizer["scratch"],
        estimated_added_seconds=added_seconds(options, volumes),
    )


def optimizer_bytes(
    weights: tuple[Weight, ...], ranks: int, options: dict[str, str], optimizer: str = "lean_adamw"
) -> Counter[str]:
    """By tier, as the first rank's `memory()` gives them. Also offloaded state, and each kind of scratch."""
    stepper = Stepper(read_settings({**options, "backend": "torch"}), read_if_saved)
    trained = [weight for weight in weights if weight.trains]
    groups = {kind: _group_of(optimizer, kind, options) for kind in {weight.kind for weight in trained}}
    embeddings = {trained[place] for place in vocabulary_matrices(dict(enumerate(each.shape for each in trained)))}
    tiers, states = Counter[str](), {}
    for weight, count in Counter(trained).items():
        storage = groups[weight.kind].storage
        storage = storage.for_embeddings() if weight in embeddings else storage
        coding = choose_coding(storage, weight.shape, weight.dtype, stepper.placement.automatic_weights)
        shard = Shard.whole(weight.shape)._replace(local_shape=weight.on_first_of(ranks).shape)
        states[weight] = Stored.empty(coding, shard, _GPU, weight.dtype)
        tiers.update({tier: count * size for tier, size in bytes_by_tier(states[weight], stepper.placement).items()})
    tiers["offloaded state"] = tiers["host"] + tiers["disk"]
    in_order = [states[weight] for weight in trained]
    enough = list(_enough_to_fill_buffers(in_order))
    tiers.update(forecast_buffer_bytes(stepper, enough))
    if stepper.placement.updates_on(_GPU) == _GPU:
        tiers["scratch"] = scratch_bytes(stepper, enough)
        tiers["reduction"] = reduction_scratch_bytes(in_order, stepper.gradients.steps_early)
    tiers["transform"] = _transform_bytes(trained, groups, ranks, stepper.gradients.steps_early)
    tiers["host"] += stepper.gradients.forecast_bytes(in_order)
    return tiers


def _group_of(optimizer: str, kind: Kind, options: dict[str, str]) -> GroupOptions:
    config = VARIANTS[optimizer].config
    keys = {key: value for key, value in options.items() if key in GROUP_KEYS}
    return read_group(completed(keys | (dict(kind) if config.needs_model() else {}), _defaults_of(config)))


@functools.cache
def _defaults_of(config: type[Config]) -> dict[str, Any]:
    """Only an optimizer that mixes rules is built to find them, since torch then imports its compiler, for seconds."""
    if not config.needs_model():
        return {"rule": config.optimizer_class._RULE}
    return config().build([{"params": []}], backend="torch").defaults


def _transform_bytes(trained: list[Weight], groups: dict[Kind, GroupOptions], ranks: int, one_by_one: bool) -> int:
    """On one GPU. The ranks of a sharded run also hold what they send and receive, which at most doubles it."""
    transforms = {kind: each.transform for kind, each in groups.items() if each.transform}
    stand_ins = {each: torch.empty(each.shape, device="meta") for each in set(trained) if each.kind in transforms}
    pairs = [(stand_ins[weight], transforms[weight.kind]) for weight in trained if weight in stand_ins]
    return transform_scratch_bytes(pairs, one_by_one) * (2 if ranks > 1 else 1)


def _rule_of(optimizer: str) -> Rule:
    return RULES[VARIANTS[optimizer].config.optimizer_class._RULE]


def _enough_to_fill_buffers(states: list[Stored]) -> Iterator[Stored]:
    """A forecast of buffers walks every tile. Once they have been filled many times, repeated tensors add little."""
    elements, seen = 0, set()
    for state in states:
        if elements < _FILLS_BUFFERS or id(state) not in seen:
            yield state
        elements += state.layout.size
        seen.add(id(state))


def _shard_bytes(counts: Counter[Weight], ranks: int) -> int:
    return sum(count * weight.on_first_of(ranks).nbytes for weight, count in counts.items())


def _activation_bytes(job: Job) -> int:
    """17 values for each token, layer and unit of width, with fused attention (Korthikanti et al., 2022).

    The loss takes the logits, and two copies of them in fp32.
    """
    model = job.model
    itemsize = max(dict.fromkeys(model.weights), key=lambda weight: weight.size).dtype.itemsize
    values = model.layers + 2 * 17 if job.checkpointing else 17 * (model.layers + 1)
    return job.tokens * (values * model.width * itemsize + model.vocabulary * (itemsize + 8))
