"""The optimizers that are compared. Those of one rule share the rate that suits the rule's first contender."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import leanadam
from benchmarks.contenders import LOW_BIT_PEERS, TORCH, Factory
from benchmarks.paired import REFERENCE as REFERENCE

FIRST_RATES = {"AdamW": 1e-3, "factored": 1e-3, "Lion": 1.25e-4, "Muon": 1e-3}
"""Where the search for each rule's rate starts."""

Builder = Callable[[torch.nn.Module, float], torch.optim.Optimizer]
"""From the model and the rate."""


class Contender(NamedTuple):
    rule: str
    build: Builder
    is_slow: bool = False
    """On a CPU. These start first, so that no worker is left with a long run at the end."""


def _groups(model: torch.nn.Module, decay: float) -> list[dict[str, Any]]:
    return [
        {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": decay},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0.0},
    ]


def _adamw(factory: Factory, **options: Any) -> Builder:
    return lambda model, rate: factory(_groups(model, 0.1), lr=rate, betas=(0.9, 0.999), **options)


def _lion(model: torch.nn.Module, rate: float) -> torch.optim.Optimizer:
    """Its decay is as many times larger as its first rate is smaller, as Lion's paper advises."""
    return leanadam.Lion8bit(_groups(model, 0.8), lr=rate, betas=(0.9, 0.99))


def _muon(factory: Factory) -> Builder:
    options = {"adjust_lr_fn": "match_rms_adamw", "adam_betas": (0.9, 0.999)}
    return lambda model, rate: factory(leanadam.muon_groups(model, _groups(model, 0.1)), lr=rate, **options)


CONTENDERS = {
    REFERENCE: Contender("AdamW", _adamw(TORCH)),
    "int8": Contender("AdamW", _adamw(leanadam.AdamW8bit)),
    "bitsandbytes 8-bit": Contender("AdamW", _adamw(LOW_BIT_PEERS["bitsandbytes 8-bit"]), is_slow=True),
    "int4": Contender("AdamW", _adamw(leanadam.AdamW4bit)),
    "factored": Contender("factored", _adamw(leanadam.AdamWFactored)),
    "factored, embeddings too": Contender("factored", _adamw(leanadam.AdamWFactored, factor_embeddings=True)),
    "8-bit Lion": Contender("Lion", _lion),
    "8-bit Muon": Contender("Muon", _muon(leanadam.Muon8bit), is_slow=True),
    "fp32 Muon": Contender("Muon", _muon(leanadam.Muon), is_slow=True),
}
