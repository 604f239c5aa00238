"""All that the library knows of FSDP1, which joins parameters into one vector and gives each rank a stretch of that.

The optimizer gets that stretch, or under `use_orig_params` each parameter's part of it. Either is a plain vector.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.tensors.layout import ceil_div


def is_flattened(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def is_split_over(ranks: int, param: Tensor) -> bool | None:
    """Under `use_orig_params` a vector doesn't tell, and this is `None`."""
    if not is_flattened(param) or param.ndim != 1:
        return ranks == 1
    whole = getattr(param, "_unpadded_unsharded_size", None)
    return None if whole is None else param.numel() == ceil_div(whole.numel(), ranks)


def has_copies(params: Sequence[Tensor], group: Any) -> bool:
    """Whether two of the group's ranks hold the same stretches, going by their first weights. It is a collective."""
    starts = tuple(tuple(param.detach().flatten()[:64].tolist()) for param in params)
    are_telling = any(len(set(start)) > 1 for start in starts)  # unlike zeros or ones, which any stretch may have
    hashes: list[int | None] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(hashes, hash(starts) if are_telling else None, group)
    return any(each is not None and count > 1 for each, count in Counter(hashes).items())


def is_split(params: Sequence[Tensor]) -> bool:
    """Whether other ranks may hold other parts of these."""
    flattened = list(filter(is_flattened, params))
    if not (flattened and torch.distributed.is_initialized()) or torch.distributed.get_world_size() == 1:
        return False
    # Under NO_SHARD parameters keep their shapes, and the vectors among them are biases and norms.
    widest = max((max(param.shape) for param in flattened if param.ndim > 1), default=0)
    wholes = ((param, is_split_over(1, param)) for param in flattened)
    return not all(0 < len(param) <= widest if is_whole is None else is_whole for param, is_whole in wholes)
