"""All that the library knows of FSDP1, which joins parameters into one vector and gives each rank a stretch of that.

The optimizer gets that stretch, or under `use_orig_params` each parameter's part of it. Either is a plain vector.
"""

from __future__ import annotations

from torch import Tensor

from leanadam.tensors.layout import ceil_div


def is_flattened(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def shard_count(param: Tensor) -> int | None:
    """How many ranks it is split over. Under `use_orig_params` a vector doesn't tell, and this is `None`."""
    if not is_flattened(param) or param.ndim != 1:
        return 1
    whole = getattr(param, "_unpadded_unsharded_size", None)
    return None if whole is None else ceil_div(whole.numel(), param.numel())
