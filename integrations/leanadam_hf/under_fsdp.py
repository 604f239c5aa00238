"""What leanadam's optimizers need of the Trainer under FSDP. Its settings are changed for those optimizers alone."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any
from unittest import mock


def norm_keywords(model: Any) -> dict[str, Any]:
    """FSDP1's parameters don't tell which ranks the gradient norm is over."""
    for module in model.modules() if model is not None else ():
        if type(module).__name__ == "FullyShardedDataParallel" and module.sharding_strategy.name != "NO_SHARD":
            return {"process_group": module.process_group}
    return {}


def extend(module: Any, undo: ExitStack) -> None:
    """`module` is `transformers.trainer`."""
    stock_train, stock_load = module.Trainer.train, getattr(module, "load_fsdp_optimizer", None)

    class SyncEachBatch(module.TrainerCallback):  # type: ignore[misc]
        """Under `no_sync`, FSDP2 keeps whole gradients on the device, and gives none to `gradients="offload"`."""

        def __init__(self, accelerator: Any) -> None:
            self._accelerator = accelerator

        def on_train_begin(self, *_: Any, optimizer: Any = None, **__: Any) -> None:
            if (ours := _ours(optimizer)) and ours.memory().gradient_bytes:
                self._accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True

    @functools.wraps(stock_train)
    def train(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with ExitStack() as stack:
            if self.is_fsdp_enabled or getattr(self, "is_distributed_loading_by_transformers", False):
                stack.enter_context(mock.patch.dict(self.accelerator.gradient_state.plugin_kwargs))
                self.add_callback(callback := SyncEachBatch(self.accelerator))
                stack.callback(self.remove_callback, callback)
            return stock_train(self, *arguments, **keywords)

    def load(plugin: Any, accelerator: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        """`offload_to_cpu` has torch load a sharded checkpoint into a plain copy of the state, which can't convert."""
        assert stock_load
        with ExitStack() as stack:
            if _ours(optimizer) and plugin.fsdp_version == 2 and plugin.state_dict_type.name == "SHARDED_STATE_DICT":
                stack.enter_context(mock.patch.object(plugin.state_dict_config, "offload_to_cpu", False))
            return stock_load(plugin, accelerator, optimizer, *arguments, **keywords)

    undo.enter_context(mock.patch.object(module.Trainer, "train", train))
    if stock_load:
        undo.enter_context(mock.patch.object(module, "load_fsdp_optimizer", load))


def _ours(optimizer: Any) -> Any:
    import leanadam

    inner = getattr(optimizer, "optimizer", optimizer)
    return inner if isinstance(inner, leanadam.Optimizer) else None
