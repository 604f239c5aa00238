"""What the modes that take gradients during the backward pass share."""

from __future__ import annotations

import abc
import gc
import threading
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo  # `torch.compiler.disable` would import the compiler, for seconds

from leanadam.gradients import bystanders, clipping
from leanadam.gradients.hooks import Hooks
from leanadam.gradients.keep import GradientSource, is_capturing, refuse_gradient
from leanadam.gradients.passes import Passes
from leanadam.options.groups import Groups, Member, members
from leanadam.options.keywords import Settings
from leanadam.tensors.shards import is_distributed, wait_for_host_copy


class Taking(GradientSource, abc.ABC):
    def __init__(self, stepper: Any) -> None:
        super().__init__(stepper)
        self.settings: Settings = stepper.settings
        if stepper.zero:
            raise ValueError(f"gradients='{self.settings['gradients']}' doesn't work under a ZeRO wrapper: use FSDP2.")
        self.hooks, self._lock = Hooks(self._on_gradient), threading.RLock()  # each device has its backward thread
        self._members: dict[Tensor, Member] = {}
        self._outline: list[list[int]] = []
        self._optimizer: Any = lambda: None
        self._is_prepared, self._passes = False, Passes()

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Its `state` and `param_groups` may be replaced at any time, so the hooks ask it for them."""
        return self._optimizer()  # type: ignore[no-any-return]

    @property
    def groups(self) -> Groups:
        return self.optimizer.param_groups if self.optimizer else []

    def begin(self, optimizer: torch.optim.Optimizer) -> None:
        self.watch(optimizer)

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = self._optimizer if self.optimizer else weakref.ref(optimizer)
        trainable = [[param for param in group["params"] if param.requires_grad] for group in self.groups]
        outline = [list(map(id, params)) for params in trainable]
        if outline != self._outline or self.hooks.count() != len(self._members):
            self.hooks.attach(param for params in trainable for param in params)
            self._members = {member.param: member for member in members(self.groups) if member.param.requires_grad}
            self._outline, self._is_prepared = outline, False

    def gather(self, optimizer: torch.optim.Optimizer) -> None:
        self.watch(optimizer)
        self.take_the_rest()

    def forget(self) -> None:
        self.forget_taken(list(self.taken()))

    def clip_next_step(self, max_norm: float) -> float:
        return float(self._stepper.clip_next_step(self.optimizer, max_norm))

    def share_norm(self, norm: float) -> None:
        self._stepper.clipping.share_norm(norm)

    @abc.abstractmethod
    def forget_taken(self, params: Sequence[Tensor]) -> None: ...

    @abc.abstractmethod
    def taken(self) -> Collection[Tensor]:
        """The parameters whose gradients have been taken since the last step."""

    @abc.abstractmethod
    def _prepare(self, trainable: Sequence[Member]) -> None:
        """Checks and allocates for all of these at once, before the first of their gradients is taken."""

    @abc.abstractmethod
    def _take(self, member: Member, grad: Tensor) -> None: ...

    def _end_pass(self) -> None:
        """Called at the end of a backward pass, on the streams of its caller."""

    def take_the_rest(self) -> None:
        """Gradients that were assigned, or that came before their parameter had a hook."""
        for param in [param for group in self.groups for param in group["params"] if param.grad is not None]:
            if param not in self._members:  # it has been frozen
                self._members[param] = next(each for each in members(self.groups) if each.param is param)
                self._is_prepared = False
            self._on_gradient(param)

    @_disable_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        with self._lock, torch.no_grad():
            if (grad := param.grad) is None:
                return
            member = self._members[param]
            member = member._replace(group=self.groups[member.group_number])
            refuse_gradient(member, grad)
            if is_capturing():
                raise RuntimeError("A CUDA graph can't capture the taking of gradients: use gradients='keep'.")
            if not self._is_prepared:
                self._refuse_engines()
                clipping.install()
                bystanders.install()
                self._prepare([each for each in members(self.groups) if each.param in self._members])
                self._is_prepared = True
            self._passes.begin(self._end_pass)
            wait_for_host_copy(grad)
            self._take(member, grad)
            param.grad = None

    def _refuse_engines(self) -> None:
        """Neither tells an optimizer that it is there, so they are looked for among the process's objects."""
        mode = f"gradients='{self.settings['gradients']}'"
        if _exists(torch.amp.GradScaler, lambda scaler: scaler.state_dict() and scaler._scale is not None):
            raise RuntimeError(
                f"{mode} would hide gradients from this process's GradScaler: delete it, and train in bf16."
            )
        if not (dist.is_available() and dist.is_initialized()):
            return
        is_sharded = any(map(is_distributed, self._members)) or self.settings["process_group"] is not None
        ddp = torch.nn.parallel.DistributedDataParallel
        if (dist.get_world_size() > 1 and not is_sharded) or _exists(
            ddp, lambda wrapper: any(param in self._members for param in wrapper.parameters())
        ):
            raise RuntimeError(
                f"{mode} would take gradients before DDP, or anything like it, has averaged them: use FSDP2. If each "
                "rank has a model of its own, say so with process_group."
            )


def _exists(kind: type, matters: Any) -> bool:
    def found() -> bool:
        return any(issubclass(type(each), kind) and matters(each) for each in gc.get_objects())

    return found() and gc.collect() >= 0 and found()  # it may be garbage, from an earlier run
