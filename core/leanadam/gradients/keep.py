"""`gradients="keep"`, which leaves them in `.grad`. The other sources start from this one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.formats.coding import PARAMETER_DTYPES
from leanadam.formats.stored import Stored
from leanadam.gradients import hooks
from leanadam.options.groups import GroupOptions, Member
from leanadam.tensors.shards import local

GradOf = Callable[[Tensor], Any]


class GradientSource:
    steps_early = False
    """Whether it has each parameter updated during the backward pass, which leaves nothing for `step()`."""

    grad_of: GradOf = operator.attrgetter("grad")
    """A parameter's gradient for the step, or `None`. It is whole after `gather`."""

    def __init__(self, stepper: Any) -> None:
        self._stepper = stepper

    def begin(self, optimizer: torch.optim.Optimizer) -> None:
        """Called once, when the optimizer has its parameters."""
        hooks.detach([param for group in optimizer.param_groups for param in group["params"]])

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        """Called whenever the parameters may have changed."""

    def gather(self, optimizer: torch.optim.Optimizer) -> None:
        """Called before the gradients are read."""

    def norm_of_spent(self, optimizer: torch.optim.Optimizer, limit: float) -> float:
        """If it steps early: the norm of the gradients that have been applied since the last `step()`."""
        raise NotImplementedError

    def end_step(self, options: Mapping[int, GroupOptions]) -> None:
        pass

    def forget(self) -> None:
        """The optimizer's `zero_grad`."""

    def evict(self) -> None:
        """Leaves nothing on the device."""

    def nbytes(self) -> int:
        """Of host memory that is kept for gradients."""
        return 0

    def forecast_bytes(self, states: Sequence[Stored]) -> int:
        return 0


def refuse_gradient(member: Member, grad: Tensor) -> None:
    """Raises if no backend can take it. A sum on the host has the shape of this rank's shard."""
    if grad.layout is not torch.strided:
        fault = "leanadam does not support sparse gradients: pass sparse=False, or give it to torch.optim.SparseAdam"
    elif grad.dtype not in PARAMETER_DTYPES:
        fault = f"leanadam does not support {grad.dtype} gradients: use torch.optim, or torch.view_as_real if complex"
    elif grad.shape != member.param.shape and grad.shape != local(member.param).shape:
        fault = f"its gradient has shape {tuple(grad.shape)}: set .grad to None after resizing a parameter"
    else:
        return
    with member.named_in_errors():
        raise RuntimeError(fault)


def is_capturing() -> bool:
    """Whether work on the current stream goes into a CUDA graph."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
