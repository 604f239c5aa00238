"""A tensor that holds no memory, and stands in for values that are kept elsewhere, or in another form."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class Keeper(Protocol):
    def read(self, device: torch.device) -> Tensor:
        """All the values, in a contiguous tensor on `device`. It may be the keeper's own."""

    def write(self, values: Tensor) -> None:
        """Takes a result of `read` that has been written to."""


class StandIn(Tensor):
    """Each operation reads the values for as long as it runs, and hands them back if it wrote to them."""

    keeper: Keeper
    outline: Tensor
    """On the meta device: the view that this is, of all the keeper's values."""
    is_whole = True
    """Whether that view is all of them, as they lie."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, keeper: Keeper, outline: Tensor, device: torch.device) -> Any:
        layout = {"strides": outline.stride(), "storage_offset": outline.storage_offset(), "dtype": outline.dtype}
        with torch.inference_mode(False):  # it may be kept, and written to later
            stand_in = cls._make_wrapper_subclass(cls, outline.shape, device=device, **layout)
        stand_in.keeper, stand_in.outline = keeper, outline
        return stand_in

    @classmethod
    def of(cls, keeper: Keeper, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> StandIn:
        stand_in: StandIn = cls(keeper, torch.empty(shape, dtype=dtype, device="meta"), device)
        return stand_in

    def within(self, values: Tensor) -> Tensor:
        """This view of a result of the keeper's `read`."""
        flat = values.view(-1).view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"{op} can't reshape a tensor whose values leanadam keeps: assign a new tensor instead.")
        if op.is_view and isinstance(first := args[0], StandIn):
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # such as `to`, which may copy
                return result
            return tree_map_only(Tensor, first._viewed_as, op(first.outline, *args[1:], **kwargs))

        read: dict[int, Tensor] = {}
        stand_ins: dict[int, StandIn] = {}

        def with_values(stand_in: StandIn) -> Tensor:
            if id(stand_in.keeper) not in read:
                target = kwargs.get("device") if op is torch.ops.aten._to_copy.default else None
                read[id(stand_in.keeper)] = stand_in.keeper.read(target or stand_in.device)
            values = stand_in.within(read[id(stand_in.keeper)])
            stand_ins[id(values)] = stand_in
            return values

        real_args, real_kwargs = tree_map_only(StandIn, with_values, (args, kwargs))
        result = op(*real_args, **real_kwargs)
        for work in tree_leaves(result) if op.namespace == "c10d" else ():
            if isinstance(work, torch.ScriptObject):
                work.wait()  # type: ignore[attr-defined]
        for key, keeper in {id(each.keeper): each.keeper for each in _written(op, args, kwargs)}.items():
            keeper.write(read[key])
        return tree_map_only(Tensor, lambda tensor: stand_ins.get(id(tensor), tensor), result)

    def _viewed_as(self, outline: Tensor) -> StandIn:
        view: StandIn = type(self)(self.keeper, outline, self.device)
        view.is_whole = self.is_whole and _layout(view) == _layout(self)
        return view

    # What follows never reaches `__torch_dispatch__`.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise RuntimeError(".data can't resize a tensor whose values leanadam keeps: assign a new tensor instead.")
        self.copy_(values.clone() if isinstance(values, StandIn) else values)  # it may be a view of this

    def share_memory_(self) -> Tensor:
        raise RuntimeError("A tensor whose values leanadam keeps has no memory to share: share a clone of it.")

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # a write would be lost
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _written(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[StandIn]:
    for index, argument in enumerate(op._schema.arguments):
        if op.namespace == "c10d" or (argument.alias_info and argument.alias_info.is_write):  # collectives don't say
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            yield from (each for each in tree_leaves(value) if isinstance(each, StandIn))
