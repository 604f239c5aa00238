"""`gradients="keep"`, which leaves them in `.grad`. The other sources start from this one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from leanadam.backends import Backends
from leanadam.formats.coding import PARAMETER_DTYPES
from leanadam.formats.stored import Stored
from leanadam.gradients import hooks
from leanadam.options.groups import GroupOptions, Member
from leanadam.options.keywords import Settings
from leanadam.placement import Placement
from leanadam.state.callers import ZeroWrapper
from leanadam.tensors.shards import local

GradOf = Callable[[Tensor], Any]


class Step(Protocol):
    """What a source needs of the step that has it."""

    settings: Settings
    backends: Backends
    placement: Placement
    zero: ZeroWrapper | None

    def read_groups(self, optimizer: torch.optim.Optimizer, numbers: Iterable[int]) -> Mapping[int, GroupOptions]: ...

    def allocate(self, optimizer: torch.optim.Optimizer, among: Sequence[Member]) -> None: ...

    def step_one(
        self, optimizer: torch.optim.Optimizer, member: Member, grad: Tensor, options: Mapping[int, GroupOptions]
    ) -> None: ...


class GradientSource:
    steps_early = False
    """Whether it has each parameter updated during the backward pass, which leaves nothing for `step()`."""

    grad_of: GradOf = operator.attrgetter("grad")
    """A parameter's gradient for the step, or `None`. It may be asked after `gather`."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def add_group(self, optimizer: torch.optim.Optimizer, number: int) -> None:
        """Called once for each group that the optimizer is given."""
        hooks.detach(optimizer.param_groups[number]["params"])

    def watch(self) -> None:
        """Called whenever the parameters may have changed."""

    def gather(self) -> None:
        """Called before the gradients are read."""

    def scales(self, params: Sequence[Tensor]) -> list[float] | None:
        """What the step is to multiply each result of `grad_of` by, if any is not to be taken as it is."""
        return None

    def squares(self, params: Sequence[Tensor]) -> Tensor | None:
        """The `local_sums` of the scaled gradients, if the source has a quicker way to them."""
        return None

    def norm_before_clipping(self, params: Sequence[Tensor]) -> float | None:
        """If the source has seen the program clip all of these gradients."""
        return None

    def norm_of_spent(self, limit: float) -> float:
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
