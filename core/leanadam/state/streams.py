"""The stream of random bits that new state gets.

By the parameter's position alone, state that starts again would replay the same rounding, and many 16-bit weights
would never move. So a sum of the weights' bit patterns is mixed in. It is the same on every replica, in every repeat of
a run and under any sharding, and it changes as soon as a weight does.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from leanadam.tensors.ranges import read_range
from leanadam.tensors.shards import local, sum_over_shards
from leanadam.tensors.subclasses import plain

_PATTERNS = {2: torch.int16, 4: torch.int32}
_SUMMED = 2**20  # elements at a time


def new_streams(
    params: Sequence[Tensor], extra_bits: Sequence[Iterable[Tensor]], positions: Sequence[int]
) -> list[int]:
    """A weight mode's extra bits count as part of the weights. It is a collective, if a parameter is sharded."""
    patterns = [_sum_of_patterns(param) for param in params]  # all are queued before the host waits for one
    totals = [int(total) + sum(map(_sum_of_bytes, bits)) for total, bits in zip(patterns, extra_bits, strict=True)]
    # In bytes, whose sums over the ranks even fp32 holds exactly.
    digits = [list((total % 2**32).to_bytes(4, "little")) for total in totals]
    summed = sum_over_shards(torch.tensor(digits, dtype=torch.float64, device="cpu"), params).tolist()
    sums = (sum(int(digit) << 8 * place for place, digit in enumerate(row)) for row in summed)
    return [
        (total % 2 ** min(8 * param.itemsize, 31) << 32) + position
        for total, param, position in zip(sums, params, positions, strict=True)
    ]


def _sum_of_patterns(param: Tensor) -> Tensor | int:
    """Nothing about an fp64 parameter is rounded at random."""
    dtype = _PATTERNS.get(param.itemsize)
    return _wrapping_sum(plain(local(param.detach())).view(dtype)) if dtype else 0


def _sum_of_bytes(tensor: Tensor) -> int:
    return int(_wrapping_sum(tensor.reshape(-1).view(torch.uint8))) % 2**16


def _wrapping_sum(values: Tensor) -> Tensor | int:
    """In int32, the narrowest that Ascend's vector cores add. A sum may widen all its input first, so it gets parts."""
    ranges = ((start, min(start + _SUMMED, values.numel())) for start in range(0, values.numel(), _SUMMED))
    return sum(read_range(values, *each).sum(dtype=torch.int32) for each in ranges)
