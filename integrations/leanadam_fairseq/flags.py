"""Makes a variant's `FairseqDataclass` from its config, and reads one back into that config."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Iterable
from typing import Any

from fairseq.dataclass import FairseqDataclass
from omegaconf import II

import leanadam

# Stock `adam`'s spellings, and names that fairseq uses for something else.
_RENAMED = {"betas": "adam_betas", "eps": "adam_eps", "use_fp16_stats": "fp16_adam_stats", "seed": "rounding_seed"}
# fairseq owns the rate and the gradients: see its --lr and --clip-norm.
_LEFT_OUT = ("lr", "max_grad_norm", "gradients", "accumulate_in")


def dataclass_for(config: type[leanadam.Config]) -> type:
    hints = typing.get_type_hints(config)
    fields: list[Any] = [("lr", typing.List[float], II("optimization.lr"))]  # noqa: UP006 (fairseq reads the type's name)
    for field in _offered(config):
        default = str(field.default) if isinstance(field.default, tuple) else field.default
        default = 0.0 if field.name == "weight_decay" else default  # both as stock `adam`'s
        metadata = {"help": f"{config.options()[field.name]} (default: {default})"}
        kind = _kind(hints[field.name], default)
        fields.append((_flag(config, field.name), kind, dataclasses.field(default=default, metadata=metadata)))
    return dataclasses.make_dataclass(f"Lean{config.__name__}", fields, bases=(FairseqDataclass,))


def read(config: type[leanadam.Config], cfg: Any) -> leanadam.Config:
    options = {field.name: getattr(cfg, _flag(config, field.name)) for field in _offered(config)}
    return config.parse(options, lr=next(iter(cfg.lr)) if isinstance(cfg.lr, Iterable) else cfg.lr)


def _flag(config: type[leanadam.Config], name: str) -> str:
    """Where a variant has an `adam_eps` beside its own `eps`, each keeps its name."""
    return name if _RENAMED.get(name) in config.options() else _RENAMED.get(name, name)


def _offered(config: type[leanadam.Config]) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(config) if field.name in config.options().keys() - _LEFT_OUT]


def _kind(hint: Any, default: Any) -> Any:
    """`Any` lets text through to the config's parser. As a `bool`, one that is on would get a flag that means off."""
    return hint if hint in (int, float) or default is False else Any
