"""What the modes that take gradients during the backward pass share."""

from __future__ import annotations

import abc
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo  # `torch.compiler.disable` would import the compiler, for seconds
from torch.nn.parameter import is_lazy

from leanadam.gradients.hooks import Hook, Hooks
from leanadam.gradients.keep import GradientSource, Step, is_capturing, refuse_gradient
from leanadam.gradients.passes import Passes, is_in_backward
from leanadam.gradients.savings import Savings
from leanadam.options.groups import Groups, Member, members
from leanadam.tensors.shards import is_distributed, split_like, wait_for_host_copy

_INSTEAD_OF_DDP = (
    "Call fully_shard on each layer and on the model, with mesh=init_device_mesh(device_type, (world_size, 1), "
    "mesh_dim_names=('replicate', 'shard')): that FSDP2 mesh does DDP's job"
)


class Taking(GradientSource, abc.ABC):
    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._mode = f"gradients='{step.settings['gradients']}'"
        if step.zero:
            raise ValueError(f"{self._mode} doesn't work under a ZeRO wrapper: use FSDP2.")
        self._hooks, self._passes, self._savings = Hooks(self._on_gradient, self._groups), Passes(), Savings(self._mode)
        self._lock = threading.RLock()  # each device has its backward thread
        self._optimizer: Callable[[], torch.optim.Optimizer | None] = lambda: None
        self._prepared_for = -1

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Its `state` and `param_groups` may be replaced at any time, so the hooks ask it for them."""
        return self._optimizer()  # type: ignore[return-value]

    def add_group(self, optimizer: torch.optim.Optimizer, number: int) -> None:
        self._optimizer = self._optimizer if self.optimizer else weakref.ref(optimizer)
        self._hooks.add_group(number)

    def watch(self) -> None:
        self._hooks.follow(reclaim=True)

    def gather(self) -> None:
        """Takes gradients that were assigned, or that came before their parameter had a hook."""
        self.watch()
        for member in members(self._groups()):
            if (hook := self._hooks.of(member.param)) and not self._has_taken(hook, member.param):
                self._take_from(hook, member)

    @abc.abstractmethod
    def _begin_pass(self) -> None:
        """Called at a backward pass's first gradient."""

    def _end_pass(self) -> None:
        """Called at its end, on the streams of its caller."""
        self._savings.judge()

    @abc.abstractmethod
    def _prepare(self, trainable: Sequence[Member]) -> None:
        """Checks and allocates for all of these at once, before the first of their gradients is taken."""

    @abc.abstractmethod
    def _has_taken(self, hook: Hook, param: Tensor) -> bool:
        """Whether `.grad` needs no taking."""

    @abc.abstractmethod
    def _take(self, hook: Hook, member: Member, grad: Tensor) -> None:
        """Puts a stand-in in `.grad`. `grad` is split as its parameter is."""

    def _groups(self) -> Groups:
        return self.optimizer.param_groups if self.optimizer else []

    def _hooked(self) -> list[Member]:
        return [each for each in members(self._groups()) if self._hooks.of(each.param) and not is_lazy(each.param)]

    @_disable_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        with self._lock:
            if self._passes.begin(self._end_pass) or not is_in_backward():
                self._hooks.follow(reclaim=False)
                self._begin_pass()
            if (hook := self._hooks.of(param)) and not self._has_taken(hook, param):
                with self._savings.taking(param):
                    self._take_from(hook, self._hooks.member(param))

    @torch.no_grad()
    def _take_from(self, hook: Hook, member: Member) -> None:
        if member.param.grad is None:
            return
        refuse_gradient(member, member.param.grad)
        if is_capturing():
            raise RuntimeError("A CUDA graph can't capture the taking of gradients: use gradients='keep'.")
        if self._prepared_for != self._hooks.changes:
            trainable = [each for each in self._hooked() if each.param.requires_grad or each.param.grad is not None]
            self._refuse_replicas(trainable)
            self._prepare(trainable)
            self._prepared_for = self._hooks.changes
        wait_for_host_copy(member.param.grad)
        self._take(hook, member, split_like(member.param.grad, member.param))

    def _refuse_replicas(self, trainable: Sequence[Member]) -> None:
        is_sharded = self._step.settings["process_group"] or any(is_distributed(each.param) for each in trainable)
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and not is_sharded:
            raise RuntimeError(
                f"{self._mode} would take gradients before DDP, or anything like it, has averaged them, and DDP keeps "
                f"a whole copy of them in any case. {_INSTEAD_OF_DDP}. If each rank has a model of its own, say so "
                "with process_group."
            )
