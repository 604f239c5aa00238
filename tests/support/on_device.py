import torch

from support.training import gradient, make_params, params_of, snapshot

MIB = 2**20

# With buffers of 1 MiB, these make more loads than the ring has buffers.
SHAPES = ((600, 301), (33,), (9001, 7), (0, 5))


def params_on(device, dtype=torch.bfloat16, shapes=SHAPES):
    return [param.detach().to(device).requires_grad_() for param in make_params(dtype, shapes)]


def give_gradients_late(params, step):
    """The last operation is still queued when this returns, as a backward pass's is."""
    grads = [gradient(param.shape, index, step).to(param.dtype).to(param.device) for index, param in enumerate(params)]
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.mul(grad, 1)


def train_late(optimizer, steps, first=0, before_step=None):
    for step in range(first, first + steps):
        give_gradients_late(params_of(optimizer), step)
        if before_step:
            before_step(optimizer, step)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def on_host(optimizer):
    taken = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), snapshot(optimizer))
    return {"weights": taken["weights"], "state": taken["state"]}


def through_backward(optimizer):
    for step in range(3):
        params = params_of(optimizer)
        grads = [gradient(each.shape, index, step).to(each.dtype).to(each.device) for index, each in enumerate(params)]
        sum((param * grad).sum() for param, grad in zip(params, grads, strict=True)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return on_host(optimizer)
