"""This rank's share of state that was saved whole, as by a single process."""

from __future__ import annotations

import math

from torch import Tensor

from leanadam.state.source import Source
from leanadam.tensors.layout import ceil_div
from leanadam.tensors.shards import Shard


def share_of(whole: Source, shard: Shard) -> Source:
    """Views of the whole's tensors where its blocks are the shard's too, and else a way to decode."""
    box = tuple(slice(start, start + size) for start, size in zip(shard.offsets, shard.local_shape, strict=True))

    if stored := whole.stored:
        layout = stored.coding.layout(shard.shape, shard.local_shape)
        if shard.keeps_blocks(layout) and (shard.has_global_index(layout) or not stored.coding.has_scales):
            tensors = {
                each.name: stored.tensors[each.name][each.part(stored.layout, box)] for each in stored.coding.specs
            }
            first, row_gap = shard.origin(layout)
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

    extra_bits = {spec.name: whole.extra_bits[spec.name][box] for spec in whole.weights.specs}
    return whole._replace(moments=moments, extra_bits=extra_bits, stored=None)
