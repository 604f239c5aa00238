"""From `TrainingArguments` to an optimizer's class and keywords."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from leanadam_hf import under_deepspeed, under_fsdp

if TYPE_CHECKING:
    import leanadam


def optimizer_cls_and_kwargs(optim: str | leanadam.Config, args: Any, model: Any = None) -> tuple[type, dict[str, Any]]:
    """Returns the value for `Trainer(optimizer_cls_and_kwargs=...)`, which needs no `register()` and patches nothing.

    Args:
        optim: A name from `leanadam.VARIANTS`, or a config. Only a config's non-default fields are used.
        args: The `TrainingArguments`. They give the rate, betas, any epsilon and the decay, and `optim_args` the rest.
        model: The model, which `state_overrides`, `embedding_state` and Muon need.
    """
    choice = _Choice(choose(optim, args, model))
    choice.optim, choice.args, choice.unedited = optim, args, choose(optim, args, model)[1]
    return choice


class _Choice(tuple[type, dict[str, Any]]):
    """The Trainer unpacks it for each run, and each trial of a search has other arguments and a new model."""

    optim: str | leanadam.Config
    args: Any
    unedited: dict[str, Any]

    def __iter__(self) -> Iterator[Any]:
        trainer: Any = sys._getframe(1).f_locals.get("self")  # it has no other way to the trial's model
        if getattr(trainer, "optimizer_cls_and_kwargs", None) is not self:
            return super().__iter__()
        now = choose(self.optim, self.args, getattr(trainer, "model", None))[1]
        if not getattr(trainer, "model_init", None):
            now.pop("state_overrides", None)
        return iter((self[0], self[1] | {key: now[key] for key in now if now[key] != self.unedited.get(key)}))


def choose(
    optim: str | leanadam.Config,
    args: Any,
    model: Any,
    forced: dict[str, Any] | None = None,
    built_by: type | None = None,
) -> tuple[type, dict[str, Any]]:
    """For the arguments and the model as they are now.

    Args:
        forced: The options of `leanadam run`, which override `optim_args`.
        built_by: A class that takes the config's keywords, to use in place of the config's own.
    """
    import leanadam  # only now, since `python -m leanadam_hf` leaves it to the script to import torch

    options = {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
    }
    config_class = type(optim) if isinstance(optim, leanadam.Config) else leanadam.VARIANTS[optim].config
    options = {f"adam_{key}" if f"adam_{key}" in config_class.options() else key: options[key] for key in options}
    if isinstance(optim, leanadam.Config):
        defaults = config_class().keywords()
        options |= {key: value for key, value in optim.keywords().items() if value != defaults[key]}
    options = {key: value for key, value in options.items() if key in config_class.options()}
    config = _with_embedding_state(config_class).parse(args.optim_args or "", **options)
    if config.weight_decay != args.weight_decay:
        raise ValueError("The Trainer would override the optimizer's weight_decay: set it in TrainingArguments alone.")
    optimizer_class = built_by or config.optimizer_class
    keywords = config.keywords() | {"announce": True} | under_fsdp.norm_keywords(model) | (forced or {})
    _refuse_conflicts(keywords["gradients"], args)
    under_deepspeed.keep_the_choice(args)
    if config.embedding_state or keywords["state_overrides"]:
        keywords["state_overrides"] = _by_parameter(keywords["state_overrides"], config.embedding_state, model)
        if under_deepspeed.config_of(args):
            from leanadam_hf.regrouping import OverridesAsGroups

            return OverridesAsGroups, keywords | {"optimizer_class": optimizer_class}
    if config.needs_model():
        from leanadam_hf.regrouping import GroupedByModel, divided

        divide = functools.partial(divided, config, model)
        return GroupedByModel, keywords | {"optimizer_class": optimizer_class, "divide": divide}
    return optimizer_class, keywords


def _refuse_conflicts(gradients: str, args: Any) -> None:
    remedies = {
        "bf16=True in place of fp16=True, whose GradScaler must see the gradients": gradients == "release"
        and args.fp16,
        "FSDP2 in place of DeepSpeed": gradients != "keep" and under_deepspeed.config_of(args),
        "max_grad_norm=0, since it can't clip": gradients == "release" and args.max_grad_norm,
        "gradient_accumulation_steps=1": gradients == "release" and args.gradient_accumulation_steps > 1,
    }
    if needed := [remedy for remedy, applies in remedies.items() if applies]:
        other = " gradients=offload clips, accumulates and unscales." * (gradients == "release")
        raise ValueError(f"gradients={gradients} needs TrainingArguments with {', and '.join(needed)}.{other}")


@functools.cache
def _with_embedding_state(base: Any) -> Any:
    """The config for `optim_args`: the variant's own, and the one option that needs to see the model."""
    import typing

    import leanadam

    def keywords(self: Any) -> dict[str, Any]:
        return {key: value for key, value in base.keywords(self).items() if key != "embedding_state"}

    field = ("embedding_state", typing.get_type_hints(leanadam.AdamWConfig)["state"] | None, None)
    return dataclasses.make_dataclass(
        base.__name__, [field], bases=(base,), namespace={"keywords": keywords}, frozen=True, kw_only=True
    )


def _by_parameter(overrides: Any, embedding_state: str | None, model: Any) -> dict[Any, Any]:
    """The Trainer gives an optimizer no names. `overrides` beat `embedding_state`."""
    import leanadam

    if model is None:
        raise ValueError("state_overrides and embedding_state need the model: pass it to optimizer_cls_and_kwargs.")
    own = {each.weight: embedding_state for each in embeddings(model) if embedding_state}
    return own | leanadam.match_state_overrides(model, overrides)


def embeddings(model: Any) -> list[Any]:
    """Those that are trained."""
    import torch

    return [each for each in model.modules() if isinstance(each, torch.nn.Embedding) and each.weight.requires_grad]
