"""What `--ddp-backend fully_sharded` needs: fairscale 0.4.13's wrapper on one device, and state that it can gather."""

from __future__ import annotations

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from fairseq.distributed import fully_sharded_data_parallel
from fairseq.distributed import utils as distributed_utils
from torch import Tensor

import leanadam

# A run on one device has no process group. fairseq would import one like this from a module that fairscale has dropped.
_ALONE = SimpleNamespace(rank=lambda: 0, size=lambda: 1)


def extend() -> None:
    fully_sharded_data_parallel.dist_utils = SimpleNamespace(
        get_data_parallel_group=lambda: distributed_utils.get_data_parallel_group() or _ALONE,
        broadcast_object=_broadcast_object,
    )
    fully_sharded_data_parallel.FullyShardedDataParallel = FullyShardedDataParallel


def mark_flat_shards(params: Iterable[Tensor]) -> None:
    """Gives fairscale's flat vectors the mark of torch's own FSDP, or leanadam would take short ones for biases."""
    for param in params:
        if getattr(param, "_is_sharded", False) or hasattr(param, "_param_numels"):
            param._fsdp_flattened = True  # type: ignore[attr-defined]


def _broadcast_object(obj: Any, src_rank: int, group: Any) -> Any:
    return obj if group is _ALONE else distributed_utils.broadcast_object(obj, src_rank, group)


class FullyShardedDataParallel(fully_sharded_data_parallel.FullyShardedDataParallel):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if keywords.get("process_group") is _ALONE:
            keywords["process_group_reduce_scatter"] = "default"  # or fairscale would make a second group
        super().__init__(*arguments, **keywords)

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        if self.use_sharded_state:  # fairscale would free buffers that it hasn't made yet
            for wrapper in self._wrappers():
                wrapper._lazy_init()
        return super().load_state_dict(*arguments, **keywords)

    def gather_full_optim_state_dict(self, optim: Any) -> Any:
        """fairscale joins and splits tensors of the shard's shape, so it is given decoded moments."""
        if isinstance(inner := getattr(optim, "optimizer", None), leanadam.Optimizer):
            own = optim.state_dict() | inner.state_dict(spread=True)  # the first has the loss scale
            # Without the key that says which rank's shard it is, which fairscale would copy into the whole.
            state_dict = {key: own[key] for key in ("state", "param_groups", "loss_scale") if key in own}
            for entry in state_dict["state"].values():
                entry["step"] = int(entry["step"])  # the stock `adam` can't save any other kind
            optim = SimpleNamespace(state_dict=lambda: state_dict)
        return super().gather_full_optim_state_dict(optim)

    def _gather_optim_state(self, state: dict[int, dict[str, Any]]) -> Any:
        """For each shard: every rank's value under each key, and apart from those the tensors with no dimension."""
        if self.world_size > 1:
            return super()._gather_optim_state(state)
        return tuple(
            {
                number: {key: [value] for key, value in entry.items() if _has_no_dimension(value) == wanted}
                for number, entry in state.items()
            }
            for wanted in (False, True)
        )

    def _broadcast_pad_info_to_r0(self) -> Any:
        if self.world_size > 1:
            return super()._broadcast_pad_info_to_r0()
        return [[[0] for wrapper in self._wrappers() if wrapper.non_shared_params()]]

    def _wrappers(self) -> list[FullyShardedDataParallel]:
        """This one first, and then those of its layers."""
        return [module for module in self.modules() if isinstance(module, FullyShardedDataParallel)]


def _has_no_dimension(value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim == 0
