"""Makes torch's and accelerate's `clip_grad_norm_` see gradients that an optimizer has taken.

They would find no `.grad`, return a norm of zero and clip nothing. For other parameters the wrappers change nothing.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from leanadam.gradients import hooks
from leanadam.state.callers import frames_of
from leanadam.tensors.shards import is_distributed

_INNER = "_clip_grads_with_norm_"
_REMEDY = "use optimizer.clip_grad_norm_(), or max_grad_norm"


def install() -> None:
    _wrap_torch()
    if accelerate := sys.modules.get("accelerate"):
        _wrap_accelerate(accelerate.Accelerator)


@functools.cache
def _wrap_torch() -> None:
    """Users import the function by name, so what is wrapped is the one that it calls in turn."""
    outer = inspect.unwrap(clip_grad.clip_grad_norm_).__code__
    if _INNER not in outer.co_names:
        message = f"This torch's clip_grad_norm_ can't see gradients that leanadam has taken: {_REMEDY}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return
    stock = getattr(clip_grad, _INNER)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def clip_with_norm(parameters: Any, max_norm: float, total_norm: Tensor, foreach: bool | None = None) -> None:
        params = _listed(parameters)
        if steppers := _takers_of(params):
            frames = (frame.f_locals for frame in frames_of(clip_grad.__name__))
            options = next((each for each in frames if "error_if_nonfinite" in each), {})
            norm = _clip(steppers, params, float(max_norm), float(options.get("norm_type", math.nan)))
            if options["error_if_nonfinite"] and not math.isfinite(norm):
                raise RuntimeError("The total norm of the gradients is non-finite, so it cannot be clipped.")
            total_norm.fill_(norm)  # which the caller returns
        stock(params, max_norm, total_norm, foreach)

    setattr(clip_grad, _INNER, clip_with_norm)
    torch.nn.utils.clip_grads_with_norm_ = clip_with_norm

    @functools.wraps(clip_grad.clip_grad_value_)
    def clip_grad_value_(parameters: Any, *arguments: Any, **keywords: Any) -> None:
        if _takers_of(params := _listed(parameters)):
            raise RuntimeError(f"Gradients that leanadam has taken can't be clipped by value: {_REMEDY}.")
        clip_grad.clip_grad_value_(params, *arguments, **keywords)

    torch.nn.utils.clip_grad_value_ = clip_grad_value_


@functools.cache
def _wrap_accelerate(accelerator: Any) -> None:
    stock = accelerator.clip_grad_norm_

    @functools.wraps(stock)
    def clip_grad_norm_(self: Any, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        params = _listed(parameters)
        clip = clip_grad.clip_grad_norm_ if _takers_of(params) else functools.partial(stock, self)
        return clip(params, max_norm, norm_type)

    accelerator.clip_grad_norm_ = clip_grad_norm_


def _listed(parameters: Any) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _takers_of(params: list[Tensor]) -> list[Any]:
    """An empty list is what is left of the parameters that have a `.grad`."""
    takers = (stepper for stepper in hooks.owners() if stepper.taken())
    return [stepper for stepper in takers if not params or not set(stepper.taken()).isdisjoint(params)]


def _clip(steppers: list[Any], params: list[Tensor], max_norm: float, norm_type: float) -> float:
    if norm_type != 2 or not all(set(stepper.taken()) <= set(params) for stepper in steppers):
        raise RuntimeError(f"Gradients that leanadam has taken are clipped all together, by their 2-norm: {_REMEDY}.")
    norms = [stepper.clip_next_step(max_norm) for stepper in steppers]
    others = torch.nn.utils.get_total_norm([param.grad for param in params if param.grad is not None])
    total = math.hypot(*norms, float(others.full_tensor() if is_distributed(others) else others))
    for stepper in steppers:
        stepper.share_norm(total)
    return total
