"""Runs on known gradients, under any split of the parameters, that save and resume through the stock engines."""

import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import leanadam
from support.training import gradient, make_params

# Uneven shards, empty shards, a tensor with fp32 state, and last one with flat blocks.
SHAPES = ((67, 301), (1, 8192), (33,), (1001, 7))
# Blocks that two ranks' columns share out whole, and blocks that they cut.
ALIGNED, UNALIGNED = ((19, 1024),), ((67, 301),)

_DISK = {"placement": "disk", "offload_dir": tempfile.gettempdir()}
CONFIGURATIONS = {
    "int8": (leanadam.AdamW8bit, torch.float32, {}),
    "int4": (leanadam.AdamW4bit, torch.bfloat16, {"amsgrad": True, "weights": "exact", "max_grad_norm": 0.5}),
    "fp8": (leanadam.AdamWSwap, torch.bfloat16, {"state": "fp8", "weights": "residual", "backend": "torch"}),
    "fp16": (leanadam.AdamW, torch.float16, {"state": "fp16", "weights": "nearest"}),
    "lossless": (leanadam.AdamWCompressed, torch.float32, {}),
    "lossless_bf16": (leanadam.AdamWCompressed, torch.bfloat16, {}),
    "on disk": (leanadam.AdamW, torch.float16, {"state": "bf16", **_DISK}),
    "on the cpu": (leanadam.CPUAdam, torch.bfloat16, {"cpu_threads": 1}),
    "scaled": (leanadam.AdamWScale, torch.bfloat16, {"kahan_sum": True}),
    "lion": (leanadam.Lion8bit, torch.float32, {}),
}

FORMS = {
    "sharded": StateDictOptions(),
    "async": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True),
    "broadcast": StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True),
}


def make_model(name, split=None, shapes=SHAPES):
    params = torch.nn.ParameterList(make_params(CONFIGURATIONS[name][1], shapes))
    model, ranks = torch.nn.Sequential(params), dist.get_world_size() if split else 1
    if split == "rows":
        fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    elif split == "hybrid":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, ranks // 2), mesh_dim_names=("replicas", "rows")))
    elif split:
        sizes = (ranks,) if split == "columns" else (ranks // 2, 2)
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("rows", "columns")[-len(sizes) :])
        for index, param in enumerate(params):
            params[index] = torch.nn.Parameter(distribute_tensor(param.detach(), mesh["columns"], [Shard(1)]))
        if split == "both":
            fully_shard(model, mesh=mesh["rows"])
    return model


def make_optimizer(name, model):
    factory, _, options = CONFIGURATIONS[name]
    return factory(model.parameters(), lr=0.01, **options)


def take_steps(model, optimizer, steps):
    for step in steps:
        for index, param in enumerate(model.parameters()):
            grad = gradient(param.shape, index, step).to(param.dtype)
            if isinstance(param, DTensor):
                grad = distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)
            param.grad = grad
        optimizer.step()
        optimizer.zero_grad()


def dcp_state(model, optimizer, form="sharded"):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=FORMS[form]), strict=True))


def save(model, optimizer, path, form="sharded"):
    state = dcp_state(model, optimizer, form)
    if form == "async":
        return dcp.async_save(
            state, checkpoint_id=path, process_group=dist.new_group()
        )  # beside the step's collectives
    if not FORMS[form].full_state_dict:
        dcp.save(state, checkpoint_id=path)
    elif not dist.is_initialized() or dist.get_rank() == 0:
        torch.save(state, path)
    return None


def resume(model, optimizer, path, form="sharded"):
    if not FORMS[form].full_state_dict:
        dcp.load(state := dcp_state(model, optimizer, form), checkpoint_id=path)
    else:
        state = {"model": {}, "optimizer": {}} if form == "broadcast" and dist.get_rank() else torch.load(path)
    set_optimizer_state_dict(model, optimizer, state["optimizer"], options=FORMS[form])
    set_model_state_dict(model, state["model"], options=FORMS[form])


def results(model, optimizer):
    def whole(tensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    return [[whole(each.detach()) for each in (param, *optimizer.moments(param))] for param in model.parameters()]


def leg(split, shapes=SHAPES, save_in=None, resume_from=None, form="sharded", last=4):
    """Each configuration's weights and moments after step `last`. A checkpoint is of step 2."""
    everything = {}
    for name in CONFIGURATIONS:
        model = make_model(name, split, shapes)
        optimizer = make_optimizer(name, model)
        if resume_from:
            resume(model, optimizer, resume_from / name, form)
        else:
            take_steps(model, optimizer, range(2))
        saving = save_in and save(model, optimizer, save_in / name, form)
        take_steps(model, optimizer, range(2, last))
        if saving:
            saving.result()
        everything[name] = results(model, optimizer)
    return everything


def legs(*calls):
    """Several in one set of processes."""
    return [leg(**keywords) for keywords in calls]
