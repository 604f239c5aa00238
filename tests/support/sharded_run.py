"""One leg of a run under FSDP2 on gloo: `sharded_run.py FOLDER RANKS FIRST_STEP`.

From step 0 it takes four steps on known gradients, and saves after two through torch.distributed.checkpoint. From
step 2 it resumes. Either way it leaves each configuration's whole weights and moments in FOLDER/results.pt.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import leanadam
from support.training import gradient, make_params

# Uneven shards, empty shards, a tensor with fp32 state, and last one with flat blocks.
SHAPES = ((67, 301), (1, 8192), (33,), (1001, 7))

CONFIGURATIONS = {
    "int8": (leanadam.AdamW8bit, torch.float32, {}),
    "int4": (leanadam.AdamW4bit, torch.bfloat16, {"amsgrad": True, "weights": "exact", "max_grad_norm": 0.5}),
    "lossless": (leanadam.AdamWCompressed, torch.bfloat16, {"backend": "torch"}),
    "on disk": (
        leanadam.AdamW,
        torch.float16,
        {"state": "bf16", "placement": "disk", "offload_dir": tempfile.gettempdir()},
    ),
    "on the cpu": (leanadam.CPUAdam, torch.bfloat16, {"cpu_threads": 1}),
    "scaled": (leanadam.AdamWScale, torch.bfloat16, {"kahan_sum": True}),
}


def make_model(name):
    return torch.nn.Sequential(torch.nn.ParameterList(make_params(CONFIGURATIONS[name][1], SHAPES)))


def make_optimizer(name, model):
    factory, _, options = CONFIGURATIONS[name]
    return factory(model.parameters(), lr=0.01, **options)


def take_steps(model, optimizer, steps):
    for step in steps:
        for index, param in enumerate(model.parameters()):
            grad = gradient(param.shape, index, step).to(param.dtype)
            sharded = isinstance(param, DTensor)
            param.grad = (
                distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None) if sharded else grad
            )
        optimizer.step()
        optimizer.zero_grad()


def dcp_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model, optimizer, folder):
    state = dcp_state(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def results(model, optimizer):
    def whole(tensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    return [[whole(each.detach()) for each in (param, *optimizer.moments(param))] for param in model.parameters()]


def work(rank, folder, ranks, first):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / f"store{first}-{ranks}"), ranks), rank=rank, world_size=ranks
    )
    mesh, everything = init_device_mesh("cpu", (ranks,)), {}
    for name in CONFIGURATIONS:
        model = make_model(name)
        fully_shard(model, mesh=mesh)
        optimizer = make_optimizer(name, model)
        if first:
            resume(model, optimizer, folder / name)
        take_steps(model, optimizer, range(first, first + 2))
        if not first:
            dcp.save(dcp_state(model, optimizer), checkpoint_id=folder / name)
            take_steps(model, optimizer, range(2, 4))
        everything[name] = results(model, optimizer)
    # As under a ZeRO wrapper, each rank has parameters of its own.
    own = torch.zeros(rank, requires_grad=True)
    own.grad = torch.full_like(own, 2.0)
    norm = leanadam.AdamW([own], process_group=dist.group.WORLD).clip_grad_norm_(1.0)
    torch.testing.assert_close(norm.item(), 2 * sum(range(ranks)) ** 0.5, rtol=1e-6, atol=0)
    if rank == 0:
        torch.save(everything, folder / "results.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    arguments = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    torch.multiprocessing.spawn(work, arguments, nprocs=arguments[1])
