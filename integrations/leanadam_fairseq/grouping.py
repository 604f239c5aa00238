"""Muon's groups and overrides by name, which go by the model. fairseq gives an optimizer only a flat list."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor

import leanadam

_trainer: ContextVar[Any] = ContextVar("trainer", default=None)


@contextlib.contextmanager
def for_model_of(trainer: Any) -> Iterator[None]:
    token = _trainer.set(trainer)
    try:
        yield
    finally:
        _trainer.reset(token)


def grouped(config: leanadam.Config, params: list[Tensor]) -> Any:
    """`params` are the trainer's trainable parameters, or under `--fp16` and `--bf16` fp32 copies in their order."""
    if not config.needs_model():
        return params
    name = config.optimizer_class.__name__
    if (trainer := _trainer.get()) is None:
        raise RuntimeError(f"{name} groups the parameters by the model's modules: let fairseq's Trainer build it.")
    if trainer.is_fsdp:
        raise ValueError(f"{name} needs whole matrices, and --ddp-backend fully_sharded splits them: use pytorch_ddp.")
    copies = _copies(trainer, params, f"{name} needs whole matrices")
    groups: Any = config.groups(trainer.model, list(copies))
    return [group | {"params": [copies[each] for each in group["params"]]} for group in groups]


def overrides_for(config: leanadam.Config, params: list[Tensor]) -> dict[Tensor, Any]:
    """Its `state_overrides`, with each name replaced by the ones among `params` that it means."""
    if not config.state_overrides:
        return {}
    if (trainer := _trainer.get()) is None:
        raise RuntimeError("--state-overrides needs the model's names: let fairseq's Trainer build the optimizer.")
    if trainer.is_fsdp:
        raise ValueError("--state-overrides needs names, and --ddp-backend fully_sharded loses them: use pytorch_ddp.")
    copies = _copies(trainer, params, "--state-overrides needs single parameters")
    parts = (trainer.model, trainer.criterion)
    named = [pair for part in parts for pair in part.named_parameters(remove_duplicate=False)]
    return {
        copies[each]: state for each, state in leanadam.match_state_overrides(named, config.state_overrides).items()
    }


def _copies(trainer: Any, params: list[Tensor], need: str) -> dict[Tensor, Tensor]:
    own = [each for part in (trainer.model, trainer.criterion) for each in part.parameters() if each.requires_grad]
    if [each.shape for each in own] != [each.shape for each in params]:
        raise ValueError(f"{need}, and --fp16 flattens them: add --fp16-no-flatten-grads.")
    return dict(zip(own, params, strict=True))
