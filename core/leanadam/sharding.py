"""All that the library knows of DTensors: local parts, sums across ranks, and wrapping for checkpoints."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_distributed(tensor: object) -> TypeGuard[DTensor]:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and no DTensor exists without it
    return module is not None and isinstance(tensor, module.DTensor)


class Shard(NamedTuple):
    """This rank's part of a parameter."""

    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    first: int
    """Where its elements start in the random stream: their global index if only rows are split."""
    distributed: bool
    splits_rows: bool
    """Whether a row's elements lie on several ranks."""


def shard_of(param: Tensor) -> Shard:
    shape = tuple(param.shape)
    if not is_distributed(param):
        return Shard(shape, shape, 0, False, False)
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError("a DTensor parameter with a Partial placement can't be trained: redistribute it first")
    local_shape = tuple(local(param).shape)
    offsets = param.__create_chunk_list__()[0].offsets
    # The shards laid end to end, so that no two share random bits.
    first = sum(
        math.prod(local_shape[:dim]) * offset * math.prod(shape[dim + 1 :]) for dim, offset in enumerate(offsets)
    )
    splits_rows = any(getattr(placement, "dim", 0) != 0 for placement in param.placements)
    return Shard(shape, local_shape, first, True, splits_rows)


def local(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """This rank's part of `tensor`, split as `like` is."""
    if not is_distributed(tensor):
        return tensor
    with torch.no_grad():
        if is_distributed(like) and tensor.placements != like.placements:
            tensor = tensor.redistribute(like.device_mesh, like.placements)
        part: Any = tensor.to_local()
    return part.wait() if hasattr(part, "wait") else part  # type: ignore[no-any-return]


def distribute(part: Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """`part` as this rank's share of a tensor of `shape` that is split as `like` is."""
    if not is_distributed(like):
        return part
    stride = torch.empty(shape, device="meta").stride()
    # `from_local` would move host state to the mesh's device, so it only gets to describe a stand-in.
    stand_in = torch.empty_like(part, device="meta")
    described = type(like).from_local(
        stand_in, like.device_mesh, like.placements, shape=torch.Size(shape), stride=stride
    )
    return type(like)(part, described._spec, requires_grad=False)


def sum_over_shards(sums: Tensor, params: Sequence[Tensor]) -> Tensor:
    """Completes per-parameter `sums` (one row each), with one collective for each mesh dimension in use."""
    rows_by_split: dict[tuple[Any, tuple[int, ...]], list[int]] = defaultdict(list)
    for row, param in enumerate(params):
        if is_distributed(param):
            dims = tuple(dim for dim, placement in enumerate(param.placements) if not placement.is_replicate())
            rows_by_split[param.device_mesh, dims].append(row)
    for (mesh, dims), rows in rows_by_split.items():
        part = sums[rows]
        for dim in dims:
            part = all_reduce(part, mesh.get_group(dim), torch.device(mesh.device_type))
        sums[rows] = part
    return sums


def all_reduce(values: Tensor, group: Any, device: torch.device) -> Tensor:
    """The sum over a process group of fp64 host values, taken on `device`, where the group's backend works."""
    moved = values.clone() if device.type == "cpu" else values.float().to(device)  # not every device has fp64
    torch.distributed.all_reduce(moved, group=group)
    return moved.cpu().double()
