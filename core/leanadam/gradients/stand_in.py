"""What `.grad` holds once its gradient has been taken: a tensor with no memory, whose operations go to a keeper.

Norms, scaling, adding and zeroing have short cuts, which a keeper serves without its values on the device.
"""

from __future__ import annotations

import abc
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # `torch.compiler.disable` would import the compiler, for seconds

from leanadam.tensors.shards import is_distributed, local, with_local
from leanadam.tensors.stand_in import Keeper, StandIn

aten = torch.ops.aten

Factor = float | Tensor
"""A tensor has one element, so that scaling by what a device has worked out costs no wait."""


class Taken(abc.ABC):
    """The keeper of one parameter's gradient on this rank."""

    is_spent = False
    """Whether a step has used it. It can still be read, but the next gradient takes its place."""

    def __init__(self, grad: Tensor) -> None:
        self.shape, self.dtype, self.device = grad.shape, grad.dtype, grad.device
        self._order = [*range(grad.ndim)]
        """Of the dimensions in memory, which the stand-in keeps: autograd expects its parameter's."""
        if not grad.is_contiguous():
            self._order.sort(key=grad.stride, reverse=True)
        self.outline = torch.empty_permuted(self.shape, self._order, dtype=self.dtype, device="meta")
        self.stand_ins: weakref.WeakValueDictionary[int, Gradient] = weakref.WeakValueDictionary()

    def read(self, device: torch.device) -> Tensor:
        return self.fetch(device).permute(self._order).contiguous()

    def write(self, values: Tensor) -> None:
        self.replace(values.as_strided(self.shape, self.outline.stride()))

    @abc.abstractmethod
    def fetch(self, device: torch.device) -> Tensor:
        """The values, in the gradient's shape and dtype."""

    @abc.abstractmethod
    def replace(self, values: Tensor) -> None: ...

    @abc.abstractmethod
    def norm(self, order: float) -> Tensor | None:
        """On any device, in at least the gradient's precision. `None` has the values read instead."""

    @abc.abstractmethod
    def scale(self, factor: Factor, may_clip: bool) -> None:
        """Clipping multiplies by a tensor. Unscaling, and dividing, are not that."""

    @abc.abstractmethod
    def add(self, grad: Tensor) -> None: ...

    @abc.abstractmethod
    def zero(self) -> None: ...

    @classmethod
    @abc.abstractmethod
    def are_finite(cls, keepers: Sequence[Any]) -> bool: ...

    def before_mutation(self) -> None:  # noqa: B027
        """Called before an operation that has this among its operands writes to any of them."""

    def standing_in_for(self, grad: Tensor) -> Tensor:
        """`grad` is split as its parameter is."""
        return with_local(grad, Gradient(self, self.outline, self.device))


def keeper_of(grad: Tensor | None) -> Taken | None:
    """If `grad` stands in for a taken gradient just as it was."""
    part = local(grad) if is_distributed(grad) else grad
    if part is None or not (keeper := _whole(part)):
        return None
    return keeper if _lies_as(part, keeper) else None


class Gradient(StandIn):
    def __init__(self, keeper: Keeper, outline: Tensor, device: torch.device) -> None:
        torch._C._set_throw_on_mutable_data_ptr(self)  # or DLPack and C++ extensions would get a null pointer
        if isinstance(keeper, Taken):
            keeper.stand_ins[id(self)] = self

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name.startswith("_foreach_") and (result := _one_by_one(op, name, args, kwargs)) is not NotImplemented:
            return result
        if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
            return _unscale(*args)
        if (result := _short_cut(name, args, kwargs)) is not NotImplemented:
            return result
        return cls.in_full(op, args, kwargs)

    @classmethod
    def in_full(cls, op: Any, args: Any, kwargs: Any) -> Any:
        for each in torch.utils._pytree.tree_leaves((args, kwargs)) if _mutates(op) else ():
            if isinstance(each, cls) and isinstance(each.keeper, Taken):
                each.keeper.before_mutation()
        return super().__torch_dispatch__(op, (), args, kwargs)

    def data_ptr(self) -> int:
        raise RuntimeError("leanadam has taken this gradient, so it has no address: pass its .clone() to your kernel.")

    def share_memory_(self) -> Tensor:
        """`Module.share_memory` shares gradients too. One that a step has used is of no use to another process."""
        return self if isinstance(self.keeper, Taken) and self.keeper.is_spent else super().share_memory_()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """As in torch, views that were taken before keep the old values. `Module.to` changes dtypes and devices so."""
        old = self.keeper
        if keeper_of(self) is old is keeper_of(values):  # as after `grad.data *= 2`
            return
        if isinstance(old, Taken):
            old.before_mutation()
        is_alike = (values.shape, values.dtype, values.device) == (self.shape, self.dtype, self.device)
        if not (isinstance(old, Taken) and is_alike and keeper_of(self) is old):
            is_spent = isinstance(old, Taken) and old.is_spent  # and so must not be added to
            self._become(Gradient.of(Loose(values, is_spent), values.shape, values.dtype, values.device))
            return
        if others := [each for each in old.stand_ins.values() if each is not self and each.keeper is old]:
            loose = Loose(old.read(torch.device("cpu")))
            for each in others:
                each.keeper = loose
        self.copy_(values)

    def _become(self, other: StandIn) -> None:
        torch._C.TensorBase.data.__set__(self, other)  # type: ignore[attr-defined]
        self.keeper, self.outline = other.keeper, other.outline


class Loose:
    """Keeps a copy of values that no optimizer looks after. In a `.grad`, they are taken as an assigned tensor is."""

    def __init__(self, values: Tensor, as_zeros: bool = False) -> None:
        self._values = torch.zeros(values.shape, dtype=values.dtype, device="cpu")
        if not as_zeros:
            self.write(values)

    def read(self, device: torch.device) -> Tensor:
        return self._values.to(device)

    def write(self, values: Tensor) -> None:
        self._values.copy_(values.detach())


def _mutates(op: Any) -> bool:
    return bool(op._schema.is_mutable or op.namespace == "c10d")


def _whole(tensor: object) -> Taken | None:
    """The keeper, if `tensor` has each of its values once."""
    if not (isinstance(tensor, Gradient) and isinstance(keeper := tensor.keeper, Taken)):
        return None
    has_all = tensor.dtype == keeper.dtype and tensor.numel() == keeper.shape.numel()
    return keeper if has_all and (tensor.is_contiguous() or _lies_as(tensor, keeper)) else None


def _lies_as(tensor: Tensor, keeper: Taken) -> bool:
    """Whether each element is the keeper's at the same index."""
    are_contiguous = tensor.is_contiguous() and keeper.outline.is_contiguous()
    return tensor.shape == keeper.shape and (are_contiguous or tensor.stride() == keeper.outline.stride())


def _short_cut(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name not in _SHORT_CUTS or "out" in kwargs or not (keeper := _whole(args[0])) or not args[0].numel():
        return NotImplemented
    return _SHORT_CUTS[name](keeper, *args, **kwargs)


def _one_by_one(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """So that the device never holds the values of all the gradients in a list."""
    if "out" in kwargs or any(isinstance(each, Tensor) and each.numel() != 1 for each in args):  # a number for each
        return NotImplemented
    results = []
    for index in range(len(args[0])):
        own = [each[index] if isinstance(each, list | tuple) else each for each in args]
        if (result := _short_cut(name, own, kwargs)) is NotImplemented:
            lists = [[each[index]] if isinstance(each, list | tuple) else each for each in args]
            result = (Gradient.in_full(op, lists, kwargs) or [None])[0]
        results.append(result)
    return results if op._schema.returns else None


def _norm(keeper: Taken, grad: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **more: Any) -> Any:
    if (dim and len(dim) < grad.ndim) or (norm := keeper.norm(float(order))) is None:
        return NotImplemented
    return norm.to(more.get("dtype") or grad.dtype, copy=True).to(grad.device).view([1] * grad.ndim * keepdim)


def _sum_of_powers(
    keeper: Taken, grad: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **more: Any
) -> Any:
    """DTensor's way to a norm."""
    if (dim and len(dim) < grad.ndim) or not 0 < order < math.inf or (norm := keeper.norm(float(order))) is None:
        return NotImplemented
    return norm.pow(order).to(more.get("dtype") or grad.dtype).to(grad.device).view([1] * grad.ndim * keepdim)


def _is_factor(value: object, grad: Tensor) -> bool:
    if not isinstance(value, Tensor):
        return isinstance(value, int | float)
    is_plain = not (isinstance(value, StandIn) or value.is_complex())
    return is_plain and value.numel() == 1 and value.ndim <= grad.ndim


def _multiply(keeper: Taken, grad: Tensor, other: Any) -> Any:
    if not _is_factor(other, grad):
        return NotImplemented
    keeper.scale(other, may_clip=isinstance(other, Tensor))
    return grad


def _divide(keeper: Taken, grad: Tensor, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode or not _is_factor(other, grad) or (not isinstance(other, Tensor) and other == 0):
        return NotImplemented
    wide = other.to(torch.promote_types(grad.dtype, torch.float32)) if isinstance(other, Tensor) else other
    keeper.scale(1 / wide, may_clip=False)
    return grad


def _add(keeper: Taken, grad: Tensor, other: Any, alpha: float = 1) -> Any:
    if alpha != 1 or not isinstance(other, Tensor) or isinstance(other, StandIn) or not other.is_floating_point():
        return NotImplemented
    if other.layout is not torch.strided or other.shape != grad.shape or not _lies_as(grad, keeper):
        return NotImplemented
    if other.device != grad.device:
        return NotImplemented
    keeper.add(other)
    return grad


def _zero(keeper: Taken, grad: Tensor) -> Tensor:
    keeper.zero()
    return grad


def _unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """GradScaler's one operation."""
    keepers = [keeper for grad in grads if (keeper := _whole(grad))]
    for kind in {type(keeper) for keeper in keepers}:
        if not kind.are_finite([keeper for keeper in keepers if type(keeper) is kind]):
            found_inf.fill_(1)
    for grad in grads:
        if keeper := _whole(grad):
            keeper.scale(inverse_scale, may_clip=False)
        else:
            op = aten._amp_foreach_non_finite_check_and_unscale_.default
            Gradient.in_full(op, ([grad], found_inf, inverse_scale), {})


_IN_PLACE: dict[str, Callable[..., Any]] = {"mul_": _multiply, "div_": _divide, "add_": _add, "zero_": _zero}

_SHORT_CUTS: dict[str, Callable[..., Any]] = {
    **_IN_PLACE,
    **{f"_foreach_{name}": short_cut for name, short_cut in _IN_PLACE.items()},
    "linalg_vector_norm": _norm,
    "linalg__powsum": _sum_of_powers,
    "_foreach_norm": lambda keeper, grad, order=2, dtype=None: _norm(keeper, grad, order, dtype=dtype),
    "_foreach_powsum": lambda keeper, grad, order=2, dtype=None: _sum_of_powers(keeper, grad, order, dtype=dtype),
}
