"""This rank's share of state that was saved whole, as by a single process."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from leanadam.checkpoint.sources import Decodable, Source
from leanadam.layout import Per, TensorSpec, ceil_div
from leanadam.rules import Moments
from leanadam.sharding import Shard
from leanadam.stored import Stored


def share_of(whole: Source, shard: Shard) -> Source:
    """Views of the whole's tensors where its blocks are the shard's too, and else a way to decode."""
    box = tuple(slice(start, start + size) for start, size in zip(shard.offsets, shard.local_shape, strict=True))

    def views(specs: Sequence[TensorSpec], block_size: int = 1) -> dict[str, Tensor]:
        blocks = box
        if block_size > 1:
            start, columns = shard.first_column, math.prod(shard.local_shape[1:])
            blocks = (box[0], slice(start // block_size, ceil_div(start + columns, block_size)))
        return {spec.name: whole.tensors[spec.name][blocks if spec.per is Per.BLOCK else box] for spec in specs}

    if isinstance(whole, Stored):
        layout = whole.plan.layout(shard.shape, shard.local_shape)
        if shard.keeps_blocks(layout) and (shard.has_global_index(layout) or not whole.plan.has_scales):
            first, row_gap = shard.origin(layout)
            return whole._replace(
                layout=layout, tensors=views(whole.plan.specs, layout.block_size), first=first, row_gap=row_gap
            )

    def moments(start: int, stop: int) -> Moments:
        """Decodes the whole rows that the range touches."""
        local_row, row = math.prod(shard.local_shape[1:]), math.prod(shard.shape[1:])
        first, last = start // local_row, ceil_div(stop, local_row)
        rows = whole.moments((shard.offsets[0] + first) * row, (shard.offsets[0] + last) * row)
        parts = (each.view(-1, *shard.shape[1:])[(slice(None), *box[1:])].reshape(-1) for each in rows.present())
        return Moments(*(part[start - first * local_row : stop - first * local_row] for part in parts))

    return Decodable(moments, whole.amsgrad, whole.weights, views(whole.weights.specs), whole.stream, whole.step)
