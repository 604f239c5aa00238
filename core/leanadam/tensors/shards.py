"""All that the library knows of DTensors: local parts, sums across ranks, and wrapping for checkpoints."""

from __future__ import annotations

import math
import operator
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from leanadam.tensors.layout import Layout

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_distributed(tensor: object) -> TypeGuard[DTensor]:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and no DTensor exists without it
    return module is not None and isinstance(tensor, module.DTensor)


class Shard(NamedTuple):
    """This rank's part of a parameter."""

    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    splits: tuple[int, ...]
    """How many parts each dimension is split into."""
    distributed: bool

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Shard:
        return cls(shape, shape, (0,) * len(shape), (1,) * len(shape), False)

    def keeps_blocks(self, layout: Layout) -> bool:
        """Whether every rank's blocks are those of the whole tensor, so that their scales shard as it does."""
        if layout.block_size == 1 or not layout.by_row:
            return layout.block_size == 1
        splits, shape = self.splits[layout.row_dims :], self.shape[layout.row_dims :]
        parts = math.prod(splits)
        even = parts == splits[0] and shape[0] % parts == 0
        return parts == 1 or (even and math.prod(shape) // parts % layout.block_size == 0)

    def has_global_index(self, layout: Layout) -> bool:
        """Whether its elements can get the random bits that they would get in the whole tensor."""
        may_split = (0, layout.row_dims) if layout.by_row else (0,)
        return all(parts == 1 for dim, parts in enumerate(self.splits) if dim not in may_split)

    def origin(self, layout: Layout) -> tuple[int, int]:
        """Its first element's index in the random stream, and how many indices lie between two of its rows."""
        if not self.distributed or not self.shape:
            return 0, 0
        if self.has_global_index(layout):
            first = sum(offset * math.prod(self.shape[dim + 1 :]) for dim, offset in enumerate(self.offsets))
            return first, math.prod(self.shape[layout.row_dims :]) - math.prod(self.local_shape[layout.row_dims :])
        # The shards laid end to end, so that no two share random bits.
        ahead = (math.prod(self.local_shape[:dim] + self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        return sum(map(operator.mul, self.offsets, ahead)), 0


def shard_of(param: Tensor) -> Shard:
    shape = tuple(param.shape)
    if not is_distributed(param):
        return Shard.whole(shape)
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError("a DTensor parameter with a Partial placement can't be trained: redistribute it first")
    splits = [1] * len(shape)
    for placement, parts in zip(param.placements, param.device_mesh.shape, strict=True):
        if (dim := getattr(placement, "dim", None)) is not None:
            splits[dim] *= parts
    offsets = tuple(param.__create_chunk_list__()[0].offsets)
    return Shard(shape, tuple(local(param).shape), offsets, tuple(splits), True)


def is_another_ranks(tensor: object, like: Tensor) -> bool:
    """A DTensor that `torch.save` wrote remembers where in the mesh its rank was. A replica's is as good as ours."""
    if not (is_distributed(tensor) and is_distributed(like)) or tensor.device_mesh.shape != like.device_mesh.shape:
        return False
    theirs, ours = (each.device_mesh.get_coordinate() or () for each in (tensor, like))
    return any(a != b and not how.is_replicate() for a, b, how in zip(theirs, ours, tensor.placements, strict=False))


def mesh_shares_ranks(params: Iterable[Tensor], group: Any) -> bool:
    """Whether another rank of the process group has a shard or a copy of one of these."""
    meshes = {param.device_mesh for param in params if is_distributed(param)}
    ranks = set(torch.distributed.get_process_group_ranks(group)) if meshes else set()
    return any(len(ranks.intersection(mesh.mesh.flatten().tolist())) > 1 for mesh in meshes)


def local(tensor: Tensor, like: Tensor | None = None, unsplit: Sequence[int] = ()) -> Tensor:
    """This rank's part of `tensor`, split as `like` is, but for the dimensions `unsplit`."""
    if not is_distributed(tensor):
        return tensor
    with torch.no_grad():
        part: Any = split_like(tensor, like, unsplit).to_local()  # type: ignore[attr-defined]
    return part.wait() if hasattr(part, "wait") else part  # type: ignore[no-any-return]


def split_like(tensor: Tensor, like: Tensor | None, unsplit: Sequence[int] = ()) -> Tensor:
    if is_distributed(tensor) and is_distributed(like) and tensor.placements != _placements(like, unsplit):
        return tensor.redistribute(like.device_mesh, _placements(like, unsplit))
    return tensor


def _placements(like: DTensor, unsplit: Sequence[int]) -> tuple[Any, ...]:
    if not unsplit:
        return like.placements
    replicate = sys.modules["torch.distributed.tensor"].Replicate()
    return tuple(replicate if getattr(each, "dim", None) in unsplit else each for each in like.placements)


def with_local(tensor: Tensor, part: Tensor) -> Tensor:
    """Like `tensor`, but with `part` as this rank's."""
    return type(tensor)(part, tensor._spec, requires_grad=False) if is_distributed(tensor) else part


def wait_for_host_copy(grad: Tensor) -> None:
    """Before torch 2.13, FSDP2's CPUOffloadPolicy runs hooks while the current stream is still copying the gradient."""
    if is_distributed(grad) and grad.is_cpu and (device_type := grad.device_mesh.device_type) != "cpu":
        torch.get_device_module(device_type).current_stream().synchronize()


def distribute(part: Tensor, shape: tuple[int, ...], like: Tensor, unsplit: Sequence[int] = ()) -> Tensor:
    """`part` as this rank's share of a tensor of `shape` that is split as `like` is, but for the dims `unsplit`."""
    if not is_distributed(like):
        return part
    placements = _placements(like, unsplit)
    stride = torch.empty(shape, device="meta").stride()
    # `from_local` would move host state to the mesh's device, so it only gets to describe a stand-in.
    stand_in = torch.empty_like(part, device="meta")
    described = type(like).from_local(stand_in, like.device_mesh, placements, shape=torch.Size(shape), stride=stride)
    return type(like)(part, described._spec, requires_grad=False)


def sum_over_shards(sums: Tensor, params: Sequence[Tensor]) -> Tensor:
    """Completes per-parameter `sums` (one row each), with one collective for each mesh dimension in use."""
    rows_by_split: dict[tuple[Any, tuple[int, ...]], list[int]] = defaultdict(list)
    for row, param in enumerate(params):
        if is_distributed(param):
            dims = tuple(dim for dim, placement in enumerate(param.placements) if not placement.is_replicate())
            rows_by_split[param.device_mesh, dims].append(row)
    for (mesh, dims), rows in rows_by_split.items():
        chosen = slice(None) if len(rows) == len(params) else rows  # to index by a list, the host would wait
        part = sums[chosen]
        for dim in dims:
            part = all_reduce(part, mesh.get_group(dim), torch.device(mesh.device_type))
        sums[chosen] = part
    return sums


def complete_sums(sums: Iterable[tuple[Tensor, Tensor, Sequence[int]]]) -> None:
    """In place. Each is a vector, with the parameter and the dimensions of this rank's shard that it is a sum over.

    It takes one collective for each mesh dimension that splits any of those.
    """
    vectors: dict[tuple[Any, int], list[Tensor]] = defaultdict(list)
    for vector, param, dims in sums:
        for mesh_dim, placement in enumerate(param.placements if is_distributed(param) else ()):
            if getattr(placement, "dim", None) in dims:
                vectors[param.device_mesh, mesh_dim].append(vector)  # type: ignore[attr-defined]
    for (mesh, mesh_dim), own in vectors.items():
        whole = all_reduce(torch.cat(own), mesh.get_group(mesh_dim), torch.device(mesh.device_type))
        torch._foreach_copy_(own, whole.split(list(map(len, own))))


def all_reduce(values: Tensor, group: Any, device: torch.device) -> Tensor:
    """The sum over a process group, taken on `device`, where the group's backend works, and put where `values` are."""
    # Every rank must use one dtype, whichever backend made its values, and not every device has fp64.
    moved = values.to(device, torch.float64 if device.type == "cpu" else torch.float32, copy=True)
    torch.distributed.all_reduce(moved, group=group)
    return moved.to(values.device).to(values.dtype)
