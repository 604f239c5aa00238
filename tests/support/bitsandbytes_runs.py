"""Runs of `leanadam_bnb`'s optimizers, and comparisons with those of the real bitsandbytes."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from leanadam_bnb import optim
from support.networks import batches, make_network
from support.training import params_of, relative_error, train


def copies(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def bits(optimizer):
    """Of each parameter's state, for an optimizer of either library."""
    if hasattr(optimizer, "memory"):
        return [{"int8": 8, "fp32": 32}[tensor.format] for tensor in optimizer.memory().tensors]
    return [8 * optimizer.state[param]["state1"].itemsize for param in params_of(optimizer)]


def movement_error(ours, theirs, steps, first=0):
    """Trains both, and returns the largest relative difference between a parameter's two movements."""
    starts = [param.detach().clone() for param in params_of(theirs)]
    ends = [params_of(train(each, steps, first)) for each in (ours, theirs)]
    return max(relative_error(own - start, other - start) for start, own, other in zip(starts, *ends, strict=True))


def sharded_run(folder, steps, resume=False):
    """Under FSDP2, with 8-bit vectors and overrides. It resumes from `folder`, or else saves there after two steps."""
    network, manager = make_network(), optim.GlobalOptimManager.get_instance()
    manager.register_module_override(network[0], "weight", {"optim_bits": 32})
    fully_shard(network, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    optimizer = optim.PagedAdamW8bit(network.parameters(), min_8bit_size=0)
    manager.override_config(network[3].weight, "lr", 0.01)

    def checkpoint():
        return dict(zip(("model", "optimizer"), get_state_dict(network, optimizer), strict=True))

    if resume:
        dcp.load(loaded := checkpoint(), checkpoint_id=folder)
        set_state_dict(network, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    for step, batch in list(enumerate(batches(steps)))[2 * resume :]:
        network(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            dcp.save(checkpoint(), checkpoint_id=folder)
    return bits(optimizer), [param.full_tensor() for param in network.parameters()]
