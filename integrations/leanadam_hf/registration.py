"""`Trainer` has no plug-in point, so this wraps the static method that picks the optimizer, and extends its enum."""

from __future__ import annotations

import functools
import logging
from contextlib import ExitStack
from typing import Any

import leanadam

_log = logging.getLogger("leanadam_hf")
_undo: ExitStack | None = None


def register() -> None:
    """Makes every name in `leanadam.VARIANTS` an `optim=` value. Call it before building `TrainingArguments`.

    `adamw_8bit` stops meaning bitsandbytes, which stays available as `adamw_bnb_8bit`.
    """
    global _undo
    if _undo is not None:
        return
    try:
        from transformers import Trainer
        from transformers.training_args import OptimizerNames
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"leanadam_hf needs leanadam's 'hf' extra: {error}", name=error.name) from error

    with ExitStack() as undo:
        for name in leanadam.VARIANTS:
            if name in {member.value for member in OptimizerNames}:
                _log.info("optim='%s' now means leanadam's optimizer.", name)
            else:
                _add_member(OptimizerNames, name, undo)
        _wrap_chooser(Trainer, undo)
        _undo = undo.pop_all()


def unregister() -> None:
    """Undoes `register`. Optimizers that exist already keep working."""
    global _undo
    if _undo is not None:
        _undo.close()
        _undo = None


def _add_member(names: Any, value: str, undo: ExitStack) -> None:
    member: Any = str.__new__(names, value)
    member._name_, member._value_ = value.upper(), value
    # As a plain string, `training_args.bin` loads where leanadam is not installed.
    member.__reduce_ex__ = lambda protocol: (str, (value,))
    for table, key in ((names._member_map_, member._name_), (names._value2member_map_, value)):
        table[key] = member
        undo.callback(table.pop, key)
    names._member_names_.append(member._name_)
    undo.callback(names._member_names_.remove, member._name_)


def _wrap_chooser(trainer: Any, undo: ExitStack) -> None:
    stock = trainer.get_optimizer_cls_and_kwargs

    @functools.wraps(stock)
    def choose(args: Any, *rest: Any, **keywords: Any) -> Any:
        variant = leanadam.VARIANTS.get(getattr(args.optim, "value", args.optim))
        if variant is None:
            return stock(args, *rest, **keywords)
        config = variant.config.parse(
            args.optim_args or "",
            lr=args.learning_rate,
            betas=(args.adam_beta1, args.adam_beta2),
            eps=args.adam_epsilon,
            weight_decay=args.weight_decay,
        )
        if config.weight_decay != args.weight_decay:
            raise ValueError(
                "The Trainer would override weight_decay in optim_args: set TrainingArguments(weight_decay=...)."
            )
        return config.optimizer_class, config.keywords()

    undo.callback(setattr, trainer, "get_optimizer_cls_and_kwargs", vars(trainer)["get_optimizer_cls_and_kwargs"])
    trainer.get_optimizer_cls_and_kwargs = staticmethod(choose)
