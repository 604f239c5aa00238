"""Says whose a state dict of FSDP1's shards is. Each rank's has the same keys, and often the same shapes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from leanadam.state import callers

_KEY = "shard"


class _Owner(dict[str, int]):
    """It stops `torch.distributed.checkpoint`, which takes what the ranks hold under one key for copies."""

    def items(self) -> Any:
        if callers.is_for_distributed_checkpoint() and not callers.is_for_gathering():
            raise RuntimeError(
                "torch.distributed.checkpoint would keep only one rank's shard of optimizer.state_dict() under FSDP1. "
                "Give it the optimizer itself, or get_optimizer_state_dict(model, optimizer)."
            )
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # `weights_only=True` refuses a call of dict


def with_rank(state_dict: dict[str, Any], as_key: bool) -> dict[str, Any]:
    """Under a key that differs by rank, `torch.distributed.checkpoint` keeps every rank's."""
    return {_name(_own()): state_dict} if as_key else {**state_dict, _KEY: _Owner(_own())}


def own_shard(checkpoint: Any) -> Any:
    """Undoes `with_rank`, and refuses another rank's state."""
    if not (isinstance(checkpoint, Mapping) and torch.distributed.is_available()):
        return checkpoint
    if isinstance(owner := checkpoint.get(_KEY), Mapping) and owner.keys() == _own().keys() and owner != _own():
        raise ValueError(
            f"The checkpoint holds FSDP1's shard of {_name(owner)}, and this is {_name(_own())}. Have each rank save "
            "and load its own state_dict(), or use FSDP.optim_state_dict(model, optimizer), which reshards."
        )
    return checkpoint.get(_name(_own()), checkpoint)


def _own() -> dict[str, int]:
    if not torch.distributed.is_initialized():
        return {"rank": 0, "world_size": 1}
    return {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}


def _name(owner: Mapping[str, int]) -> str:
    return f"rank {owner['rank']} of {owner['world_size']}"
