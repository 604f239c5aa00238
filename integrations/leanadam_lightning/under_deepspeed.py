"""Keeps DeepSpeed from stepping another optimizer than the one that the module asks for.

With an "optimizer" block in DeepSpeed's config, Lightning never calls `configure_optimizers`, and offers no hook to
object from. So importing the adapter wraps `DeepSpeedStrategy.init_deepspeed`. `UNDO.close()` unwraps it.
"""

from __future__ import annotations

import functools
import warnings
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch.utils._pytree import tree_leaves

import leanadam
from leanadam_lightning.packages import INSTALLED

UNDO = ExitStack()


def extend() -> None:
    for package in INSTALLED:
        _wrap(package)


def _wrap(lightning: ModuleType) -> None:
    strategy = lightning.strategies.DeepSpeedStrategy
    stock = strategy.init_deepspeed

    @functools.wraps(stock)
    def init_deepspeed(self: Any) -> None:
        module = self.lightning_module
        has_choice = lightning.utilities.model_helpers.is_overridden("configure_optimizers", module)
        if "optimizer" in self.config and module.trainer.training and has_choice:
            _refuse_if_ours(module)
        stock(self)

    strategy.init_deepspeed = init_deepspeed
    UNDO.callback(setattr, strategy, "init_deepspeed", stock)


def _refuse_if_ours(module: Any) -> None:
    try:
        chosen = module.configure_optimizers()
    except Exception as error:  # Lightning would not have called it, so it may never have worked
        warnings.warn(
            f"DeepSpeed steps the optimizer in its config. configure_optimizers, which is unused, raised {error!r}.",
            RuntimeWarning,
            stacklevel=2,
        )
        return
    if any(isinstance(each, leanadam.Optimizer) for each in tree_leaves(chosen)):
        raise ValueError(
            "DeepSpeed would step the optimizer in its config, and not leanadam's. Delete the config's \"optimizer\" "
            "block: the rate and the other options then come from configure_optimizers."
        )
