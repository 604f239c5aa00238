"""This rank's share of state that was saved whole, as by a single process."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from leanadam.state.source import Source
from leanadam.tensors.layout import ceil_div
from leanadam.tensors.shards import Shard
from leanadam.tensors.specs import TensorSpec


def share_of(whole: Source, shard: Shard) -> Source:
    """Views of the whole's tensors where its blocks are the shard's too, and else a way to decode."""
    box = tuple(slice(start, start + size) for start, size in zip(shard.offsets, shard.local_shape, strict=True))

    def views(tensors: Mapping[str, Tensor], specs: Sequence[TensorSpec], block_size: int = 1) -> dict[str, Tensor]:
        blocks = box
        if block_size > 1:
            start, columns = shard.first_column, math.prod(shard.local_shape[1:])
            blocks = (box[0], slice(start // block_size, ceil_div(start + columns, block_size)))
        return {spec.name: tensors[spec.name][blocks if spec.per_block else box] for spec in specs}

    if stored := whole.stored:
        layout = stored.coding.layout(shard.shape, shard.local_shape)
        if shard.keeps_blocks(layout) and (shard.has_global_index(layout) or not stored.coding.has_scales):
            tensors, (first, row_gap) = (
                views(stored.tensors, stored.coding.specs, layout.block_size),
                shard.origin(layout),
            )
            return Source.of(
                stored._replace(layout=layout, tensors=tensors, first=first, row_gap=row_gap), whole.step, whole.others
            )

    def moments(start: int, stop: int) -> list[Tensor]:
        """Decodes the whole rows that the range touches."""
        local_row, row = math.prod(shard.local_shape[1:]), math.prod(shard.shape[1:])
        first, last = start // local_row, ceil_div(stop, local_row)
        rows = whole.moments((shard.offsets[0] + first) * row, (shard.offsets[0] + last) * row)
        parts = (each.view(-1, *shard.shape[1:])[(slice(None), *box[1:])].reshape(-1) for each in rows)
        return [part[start - first * local_row : stop - first * local_row] for part in parts]

    return whole._replace(moments=moments, extra_bits=views(whole.extra_bits, whole.weights.specs), stored=None)
