"""What only fairseq's `Trainer` can see: the checkpoint's history, and options that concern the optimizer from afar."""

from __future__ import annotations

import functools
from typing import Any

from fairseq.optim import OPTIMIZER_REGISTRY
from fairseq.trainer import Trainer

import leanadam
from leanadam_fairseq.optimizers import LeanOptimizer


def extend() -> None:
    stock = Trainer._build_optimizer

    @functools.wraps(stock)
    def build_optimizer(trainer: Any) -> None:
        stock(trainer)
        if trainer.cfg.optimizer._name in leanadam.VARIANTS:
            _refuse_what_needs_plain_moments(trainer)
            _accept_any_adam(trainer)

    Trainer._build_optimizer = build_optimizer


def _accept_any_adam(trainer: Any) -> None:
    """fairseq resumes only under the class name that it saved, whereas ours convert the state of every Adam."""
    adams = {"FairseqAdam", "FairseqCPUAdam", *(OPTIMIZER_REGISTRY[name].__name__ for name in leanadam.VARIANTS)}
    history = trainer._optim_history
    if isinstance(trainer.optimizer, LeanOptimizer) and history and history[-1]["optimizer_name"] in adams:
        history.append({**history[-1], "optimizer_name": type(trainer.optimizer).__name__})


def _refuse_what_needs_plain_moments(trainer: Any) -> None:
    cfg = trainer.cfg
    if cfg.optimization.use_bmuf and cfg.bmuf.average_sync:
        raise ValueError("leanadam's optimizers can't average their state across ranks: drop --average-sync.")
    if trainer.is_fsdp and not (cfg.distributed_training.use_sharded_state or cfg.checkpoint.no_save_optimizer_state):
        raise ValueError(
            "--ddp-backend fully_sharded can't gather leanadam's state into one checkpoint: add --use-sharded-state."
        )
