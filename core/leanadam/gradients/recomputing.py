"""Refuses activation checkpointing that would recompute with a weight that this backward pass has updated.

A segment that uses a weight normally is recomputed before that weight has its gradient. One that reads it with no
gradient, as a detached or tied target does, may be recomputed later, and autograd's checks of versions don't see that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves

from leanadam.gradients.passes import is_in_backward

_READ_NO_VALUES = ("to", "type_as", "view_as", "expand_as", "reshape_as")


class _Updated(Parameter):
    """A parameter's class from its update until the end of that backward pass."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_in_backward():  # the pass has raised
            for each in tree_leaves((args, kwargs)):
                unguard(each)
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            if _is_recomputing() and isinstance(result, Tensor) and not result.requires_grad and _reads(function, args):
                raise RuntimeError(
                    "Activation checkpointing recomputes a segment with a weight that gradients='release' has already "
                    "updated. Detach and clone that weight outside the segment and pass it in, or use 'offload'."
                )
        return result


def guard(param: Tensor) -> None:
    if type(param) is Parameter:
        param.__class__ = _Updated


def unguard(param: object) -> None:
    if type(param) is _Updated:
        param.__class__ = Parameter  # type: ignore[assignment]


def _is_recomputing() -> bool:
    """As opposed to running a hook, which may look at the new weights."""
    node = torch._C._current_autograd_node()
    if node is None or "AccumulateGrad" in node.name():
        return False
    is_saving = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return torch.is_grad_enabled() or is_saving or "Checkpoint" in node.name()


def _reads(function: Any, args: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name in _READ_NO_VALUES:
        return type(args[0]) is _Updated
    return not (name.endswith("_like") or name.startswith("new"))
