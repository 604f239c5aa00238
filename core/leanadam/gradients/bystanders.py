"""What else in torch expects to find `.grad`: other optimizers, and a module's `zero_grad`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from leanadam.gradients import hooks


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_make_way)
    stock = torch.nn.Module.zero_grad

    @functools.wraps(stock)
    def zero_grad(self: torch.nn.Module, set_to_none: bool = True) -> None:
        for stepper in (stepper for stepper in hooks.owners() if stepper.taken()):
            stepper.forget_taken([param for param in self.parameters() if param in stepper.taken()])
        stock(self, set_to_none)

    torch.nn.Module.zero_grad = zero_grad  # type: ignore[method-assign]


def _make_way(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A trainer that has finished may keep its optimizer alive, which must not starve the next one."""
    own = set(map(id, optimizer.param_groups))  # which a wrapper shares with what it wraps
    for stepper in (stepper for stepper in hooks.owners() if own.isdisjoint(map(id, stepper.groups))):
        params = [param for group in optimizer.param_groups for param in group["params"]]
        stepper.hooks.remove(params)
        if taken := [param for param in params if param in stepper.taken()]:
            stepper.forget_taken(taken)
            raise RuntimeError(
                f"Another optimizer, with gradients='{stepper.settings['gradients']}', has taken these gradients. "
                "It now takes no more, so run this again. To avoid that, delete it, or its trainer, first."
            )
