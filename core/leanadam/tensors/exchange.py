"""Shares out work on whole tensors among the ranks that each hold a part of every one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from leanadam.tensors.layout import ceil_div
from leanadam.tensors.shards import is_distributed, local

_Box = tuple[slice, ...]


class Exchange:
    """For *units* that are the last `dims` dimensions of a parameter `like` this one.

    Each rank becomes the owner of some units, gets their other parts, and sends the results back. Ranks that hold
    replicas, or other units of a stack, take no part in it.
    """

    def __init__(self, like: Tensor, dims: int) -> None:
        first = self._first = like.ndim - dims
        self._unit = tuple(like.shape[first:])
        self._mesh = cast(Any, getattr(like, "device_mesh", None))
        placements = like.placements if is_distributed(like) else ()
        self._splits: dict[int, Any] = {
            axis: each
            for axis, each in enumerate(placements)
            if getattr(each, "dim", -1) >= first and self._mesh.size(axis) > 1
        }
        """The placements that cut a unit, by their axes in the mesh. Those axes make the grid."""
        self._grid = [self._mesh.size(axis) for axis in self._splits]
        self.ranks = math.prod(self._grid)
        if self.ranks > 1:
            place = [self._mesh.get_local_rank(axis) for axis in self._splits]
            self._number = sum(index * math.prod(self._grid[dim + 1 :]) for dim, index in enumerate(place))
            if _shape_of(self._box(place)) != local(like).shape[first:]:
                raise ValueError(f"its shards, under {placements}, can't be put together: use Shard placements")

    def scratch_elements(self, owned: int) -> int:
        """If a rank owns this many units at a time."""
        return 2 * owned * self.ranks * self._largest_part() if self.ranks > 1 else 0

    def apply(self, function: Callable[[Tensor], None], parts: Tensor) -> None:
        """`parts` are this rank's of some units. They change as `function` would change the stack of whole units."""
        if self.ranks == 1:
            function(parts)
            return
        each, size = ceil_div(len(parts), self.ranks), math.prod(parts.shape[1:])
        owned = len(range(len(parts))[self._number * each :][:each])
        # Parameters may rest on the CPU, under a mesh of GPUs.
        mail = parts.new_zeros(self.ranks, each, self._largest_part(), device=self._mesh.device_type)
        mail.flatten(0, 1)[: len(parts), :size] = parts.view(len(parts), size)
        for dim in range(len(self._grid)):
            mail = self._deliver(mail, dim)
        if owned:
            self._apply_to_whole(function, mail[:, :owned])
        for dim in range(len(self._grid)):
            mail = self._deliver(mail, dim)
        parts.view(len(parts), size).copy_(mail.flatten(0, 1)[: len(parts), :size])

    def _apply_to_whole(self, function: Callable[[Tensor], None], mail: Tensor) -> None:
        whole = mail.new_empty(mail.shape[1], *self._unit)
        boxes = [whole[(slice(None), *self._box(place))] for place in itertools.product(*map(range, self._grid))]
        pairs = [(box, sent[:, : box[0].numel()].view(box.shape)) for box, sent in zip(boxes, mail, strict=True)]
        for box, sent in pairs:
            box.copy_(sent)
        function(whole)
        for box, sent in pairs:
            sent.copy_(box)

    def _deliver(self, mail: Tensor, dim: int) -> Tensor:
        """`mail` has a slot for each rank. The leading dimension turns from receivers to senders, and goes last."""
        received = torch.empty_like(mail)
        torch.distributed.all_to_all_single(received, mail, group=self._mesh.get_group(list(self._splits)[dim]))
        grid = self._grid[dim], self.ranks // self._grid[dim]
        mail.view(*grid[::-1], -1).copy_(received.view(*grid, -1).transpose(0, 1))
        return mail

    def _box(self, place: Sequence[int]) -> _Box:
        """What the rank at this place of the grid holds of a unit. Parts are cut as `torch.chunk` cuts them."""
        spans = [range(size) for size in self._unit]
        cuts = zip(self._splits.values(), self._grid, place, strict=True)
        # FSDP2's placement on top of tensor parallelism comes first in the mesh, but cuts what the other has left.
        for placement, parts, index in sorted(cuts, key=lambda cut: getattr(cut[0], "split_factor", 1)):
            dim = placement.dim - self._first
            length = ceil_div(len(spans[dim]), parts)
            spans[dim] = spans[dim][index * length : (index + 1) * length]
        return tuple(slice(span.start, span.start + len(span)) for span in spans)

    def _largest_part(self) -> int:
        return math.prod(_shape_of(self._box([0] * len(self._grid))))


def _shape_of(box: _Box) -> tuple[int, ...]:
    return tuple(each.stop - each.start for each in box)
