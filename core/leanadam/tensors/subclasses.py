"""Tensors whose memory doesn't simply hold their values, such as quantised weights. Only `copy_` touches them."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import Parameter


def is_subclass(tensor: Tensor) -> bool:
    kind = type(tensor)
    return kind is not Tensor and kind is not Parameter and _has_own_behaviour(kind, tensor.device)


def is_lazy(tensor: Tensor) -> bool:
    """Autograd may leave a gradient whose negation is still to be done, or one of zeros that has no memory."""
    return tensor.is_neg() or tensor._is_zerotensor()


def plain(tensor: Tensor) -> Tensor:
    """The tensor itself, or its values in an ordinary one."""
    if not (is_subclass(tensor) or is_lazy(tensor)):
        return tensor
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    values.copy_(tensor)
    return values


@functools.cache
def _has_own_behaviour(kind: type[Tensor], device: torch.device) -> bool:
    if kind is type(torch.empty(0, device=device)):  # a device implemented in Python has a class for its tensors
        return False
    ancestors = kind.__mro__[: kind.__mro__.index(Tensor)]
    hooks = ("copy_", "__torch_dispatch__", "__torch_function__")
    return any(hook in vars(ancestor) for ancestor in ancestors if ancestor is not Parameter for hook in hooks)
