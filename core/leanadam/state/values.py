"""Checks and sizes of the single values of an entry, whoever wrote it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from leanadam.options.checks import number
from leanadam.tensors.shards import is_another_ranks, is_distributed, local
from leanadam.tensors.subclasses import is_subclass

OTHER_MODEL = "the checkpoint is of another model, or of these parameters in another order"
START_AFRESH = "Load the model's weights alone to go on with fresh optimizer state"


class UnreadableError(ValueError):
    """What is wrong with an entry, and the likely cause if the entry is a checkpoint's."""

    def __init__(self, fault: str, cause: str = "the checkpoint is damaged") -> None:
        super().__init__(f"{fault}: {cause}")
        self.fault = fault


def read_step(step: Any) -> int:
    if isinstance(step, Tensor):
        step = read_tensor("step", local(step), None, None)
    count = number("step", step, below=2.0**53)
    if not count.is_integer():
        raise ValueError(f"Invalid step: {count}. It must be a whole number")
    return int(count)


def local_part(name: str, value: Any, param: Tensor, unsplit: tuple[int, ...] = ()) -> Any:
    if is_distributed(value) and not is_distributed(param):
        raise UnreadableError(f"'{name}' is sharded and the parameter is not", "use torch.distributed.checkpoint")
    if is_another_ranks(value, param):
        raise UnreadableError(
            f"'{name}' is another rank's shard",
            "have each rank save and load its own state_dict(), or use torch.distributed.checkpoint",
        )
    return local(value, param, unsplit) if is_distributed(value) else value


def read_tensor(
    name: str, value: Any, shape: tuple[int, ...] | None, dtypes: Collection[torch.dtype] | None, expanded: bool = False
) -> Tensor:
    """A plain tensor whose every element can be read. `None` admits any shape, or any real dtype.

    Unless it may be `expanded`, it has memory for each element, so that a small file can't ask for any amount of work.
    """
    if not isinstance(value, Tensor):
        raise UnreadableError(f"'{name}' is a {type(value).__name__}, not a tensor")
    if is_subclass(value) or value.layout != torch.strided or value.is_meta or value.is_nested:
        kind = type(value).__name__ if is_subclass(value) else "sparse or meta tensor"
        raise UnreadableError(f"'{name}' is a {kind}", f"it can't be read. {START_AFRESH}")
    if shape is not None and value.shape != shape:
        raise UnreadableError(f"'{name}' has shape {tuple(value.shape)}, not {shape}", OTHER_MODEL)
    if value.is_complex() or value.is_quantized or (dtypes is not None and value.dtype not in dtypes):
        raise UnreadableError(
            f"'{name}' is {value.dtype}, which its format does not use",
            "something cast the state on its way here, as torch.distributed.checkpoint does if the optimizer's `state` "
            "is not the one that was saved",
        )
    strides = zip(value.shape, value.stride(), strict=True)
    needed = max(
        value.storage_offset() + 1 + sum((size - 1) * step for size, step in strides), 0 if expanded else value.numel()
    )
    if value.numel() and needed * value.itemsize > value.untyped_storage().nbytes():
        raise UnreadableError(f"'{name}' claims {value.numel():,} elements, and holds fewer")
    return value.detach() if value.requires_grad else value


def bytes_in(value: Any) -> int:
    if isinstance(value, Tensor):
        parts = [part for part in vars(value).values() if isinstance(part, Tensor)]  # of one of torchao's
        return sum(part.nbytes for part in parts or [value])
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return sum(map(bytes_in, items))
