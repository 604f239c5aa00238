"""What only fairseq's `Trainer` can see: the checkpoint's history, and options that concern the optimizer from afar."""

from __future__ import annotations

import functools
from typing import Any

from fairseq.optim import OPTIMIZER_REGISTRY
from fairseq.trainer import Trainer

import leanadam
from leanadam_fairseq.grouping import for_model_of
from leanadam_fairseq.optimizers import LeanOptimizer


def extend() -> None:
    stock = Trainer._build_optimizer

    @functools.wraps(stock)
    def build_optimizer(trainer: Any) -> None:
        with for_model_of(trainer):
            stock(trainer)
        if trainer.cfg.optimizer._name in leanadam.VARIANTS:
            _refuse_what_would_fail_later(trainer)
            _accept_any_adam(trainer)
            for group in trainer.optimizer.param_groups:  # --zero-sharding puts it there, and checkpoints would have it
                group.pop("state_overrides", None)

    Trainer._build_optimizer = build_optimizer


def _accept_any_adam(trainer: Any) -> None:
    """fairseq resumes only under the class name that it saved, whereas ours convert the state of every Adam."""
    adams = {"FairseqAdam", "FairseqCPUAdam", *(OPTIMIZER_REGISTRY[name].__name__ for name in leanadam.VARIANTS)}
    history = trainer._optim_history
    if isinstance(trainer.optimizer, LeanOptimizer) and history and history[-1]["optimizer_name"] in adams:
        history.append({**history[-1], "optimizer_name": type(trainer.optimizer).__name__})


def _refuse_what_would_fail_later(trainer: Any) -> None:
    cfg = trainer.cfg
    if cfg.optimization.use_bmuf and cfg.bmuf.average_sync:
        raise ValueError("leanadam's optimizers can't average their state across ranks: drop --average-sync.")
    sharding, saving = cfg.distributed_training, cfg.checkpoint
    gathers = trainer.is_fsdp and not (sharding.use_sharded_state or saving.no_save or saving.no_save_optimizer_state)
    if gathers and sharding.not_fsdp_flatten_parameters:  # fairscale would raise only at the first checkpoint
        raise ValueError(
            "fairscale can't gather an optimizer's state under --not-fsdp-flatten-parameters: add --use-sharded-state."
        )
