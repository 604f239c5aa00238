"""`health()` and `announce=True` on shards. DeepSpeed's flat partitions are in its own test."""

import logging.handlers

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import leanadam
from support.networks import make_network
from support.ranks import on_ranks
from support.training import gradient, make_params, randn


def on_network(wrap, **options):
    network = wrap(make_network())
    optimizer = leanadam.AdamW4bit(network.parameters(), monitor=True, announce=True, **options)
    for step in range(4):
        network(randn((16, 64), step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def on_matrix(split, **options):
    """Split by columns, a rank's rows are shorter than a block."""
    optimizer = leanadam.AdamW4bit([param := torch.nn.Parameter(split(make_params(shapes=[(150, 71)])[0]))], **options)
    for step in range(4):
        param.grad = split(gradient(param.shape, 0, step))
        optimizer.step()
    return optimizer


def on_each_rank():
    logging.getLogger("leanadam").addHandler(log := logging.handlers.BufferingHandler(100))
    mesh = init_device_mesh("cpu", (2,))
    runs = {
        "whole": on_network(lambda network: network),
        "FSDP2": on_network(lambda network: fully_shard(network, mesh=mesh), max_grad_norm=1.0),
        "FSDP2, release": on_network(lambda network: fully_shard(network, mesh=mesh), gradients="release"),
        "FSDP1": on_network(lambda network: FullyShardedDataParallel(network, device_id=torch.device("cpu"))),
        "whole matrix": on_matrix(torch.Tensor.detach, monitor=True),
        "columns": on_matrix(lambda tensor: distribute_tensor(tensor.detach(), mesh, [Shard(1)]), monitor=True),
    }
    reports = {name: each.health() for name, each in runs.items()} if dist.get_rank() == 0 else None
    return reports, [record.getMessage() for record in log.buffer]


def test_rank_0_alone_says_what_runs_and_may_ask_for_its_figures():
    (reports, lines), (_, others) = on_ranks(2, on_each_rank)
    assert (len(lines), others) == (4, [])
    assert all("state int4" in line and "On rank 0, its state" in line for line in lines)
    for name, report in reports.items():
        whole = reports["whole matrix" if name in ("whole matrix", "columns") else "whole"]
        assert (report.monitored_steps, report.step_error) == (4, pytest.approx(whole.step_error, rel=0.3)), name
        assert report.step_error > 0.02
