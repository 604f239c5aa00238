"""`gradients="offload"` and `"release"` on real ranks."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import leanadam
from leanadam.gradients.offloaded import Offloaded
from support import sharded_runs
from support.networks import batches, make_network
from support.ranks import on_ranks
from support.training import assert_same, params_of


def sharded(**keywords):
    model = make_network()
    for module in (model[0], model):
        fully_shard(module, **keywords)
    return model


def fit(
    model, gradients, micro_batches=1, before_step=lambda params: None, overflows=False, data=None, count=8, **options
):
    optimizer = leanadam.AdamWScale(model.parameters(), lr=0.1, eps=1e-3, gradients=gradients, **options)
    get_optimizer_state_dict(model, optimizer)  # which steps on gradients that it has assigned
    scaler, seen = torch.amp.GradScaler("cpu", enabled=overflows), []
    for number, batch in enumerate(batches(count), 1):
        loss = model(batch + (dist.get_rank() if data is None else data)).square().mean()
        scaler.scale(loss * (math.inf if overflows and (number, dist.get_rank()) == (1, 1) else 1)).backward()
        parts = (getattr(param.grad, "_local_tensor", param.grad) for param in model.parameters())
        assert all((type(part) is torch.Tensor) == (gradients == "keep") for part in parts)
        if number % micro_batches == 0:
            scaler.unscale_(optimizer)
            seen.append(before_step(list(model.parameters())))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return [sharded_runs.results(model, optimizer), seen[overflows:], scaler.get_scale()]


def clip(limit, order=2):
    return lambda params: clip_grad_norm_(params, limit, order).full_tensor()


def average(params):
    for param in params[-2:]:
        dist.all_reduce(param.grad.div_(2))


def beside_plain_parameters():
    model = make_network()
    return fully_shard(model, ignored_params=set(model[3].parameters()))


def under_fsdp2():
    def pair(gradients, *arguments, model=sharded, **keywords):
        return [fit(model(), mode, *arguments, **keywords) for mode in ("keep", gradients)]

    fetch, Offloaded.fetch = Offloaded.fetch, None  # nothing among the first runs may bring a gradient back
    pairs = [
        pair("offload", 4, max_grad_norm=0.1),
        pair("offload", 2, clip(0.1), overflows=True),
        pair("offload", 2, clip(0.01, math.inf)),
        pair("release", 1, clip(math.inf)),
    ]
    Offloaded.fetch = fetch
    return [
        *pairs,
        pair("offload", 2, lambda params: [param.grad.clamp_(-0.01, 0.01).full_tensor() for param in params]),
        pair("offload", 2, average, model=beside_plain_parameters),
    ]


def beside_ddp():
    for gradients in ("offload", "release"):
        model = DistributedDataParallel(make_network())
        optimizer = leanadam.AdamW(model.parameters(), gradients=gradients)
        with pytest.raises(RuntimeError, match=r"DDP.*fully_shard.*\(world_size, 1\)"):
            model(torch.ones(64)).sum().backward()
        assert_same(params_of(optimizer), list(make_network().parameters()))
    with pytest.raises(RuntimeError, match="release"):
        fit(model := beside_plain_parameters(), "release", 1, average)
    assert_same(model[3].weight, make_network()[3].weight)

    with pytest.raises(RuntimeError, match="can't clip"):
        fit(model := sharded(), "release", 1, clip(0.001))
    assert_same([param.full_tensor() for param in model.parameters()], list(make_network().parameters()))

    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    ddp = fit(DistributedDataParallel(make_network()), "keep")
    return [[ddp, fit(sharded(mesh=mesh), gradients)] for gradients in ("offload", "release")]


def on_two_by_two():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))

    def tensor_parallel():
        model = make_network()
        model[1] = torch.nn.Identity()
        return parallelize_module(model, mesh["model"], {"0": ColwiseParallel(), "3": RowwiseParallel()})

    models = {
        lambda: sharded(mesh=mesh): dist.get_rank(),
        tensor_parallel: 0,
        lambda: fully_shard(tensor_parallel(), mesh=mesh["data"]): mesh["data"].get_local_rank(),
    }
    return [
        [fit(model(), mode, *arguments, data=data, count=4, **options) for mode in ("keep", gradients)]
        for model, data in models.items()
        for gradients, arguments, options in (("offload", [2], {"max_grad_norm": 0.1}), ("release", [], {}))
    ]


def assert_alike(pairs):
    for number, (kept, taken) in enumerate(pairs):
        torch.testing.assert_close(taken, kept, rtol=1e-4, atol=1e-6, msg=lambda text, n=number: f"Run {n}: {text}")


def all_runs():
    return under_fsdp2() + beside_ddp()


def test_taken_gradients_act_as_kept_ones_under_fsdp2_whose_mesh_does_the_job_of_ddp():
    for pairs in on_ranks(2, all_runs):
        assert_alike(pairs)
        assert pairs[1][1][2] == 2**15


def test_taken_gradients_act_as_kept_ones_under_hsdp_tensor_parallelism_and_both():
    for pairs in on_ranks(4, on_two_by_two):
        assert_alike(pairs)
