"""Comparisons between an optimizer of ours and one of the real bitsandbytes."""

import torch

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
