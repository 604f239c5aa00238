"""`Trainer` has no plug-in point, so this wraps the static method that picks the optimizer, and extends its enum."""

from __future__ import annotations

import functools
import importlib
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from leanadam_hf import under_deepspeed, under_fsdp
from leanadam_hf.choice import choose

_log = logging.getLogger("leanadam_hf")
_undo_by_module: dict[str, ExitStack] = {}

_OURS = " (needs leanadam_hf.register())"
"""Follows a name that the Trainer has too, in a pickle. A worker's stock Trainer then shows it in its refusal."""


def register() -> None:
    """Makes every name in `leanadam.VARIANTS` an `optim=` value. Call it before building `TrainingArguments`.

    `adamw_8bit` stops meaning bitsandbytes, which stays available as `adamw_bnb_8bit`.
    """
    try:
        modules = [importlib.import_module(name) for name in EXTENSIONS]
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"leanadam_hf needs leanadam's 'hf' extra: {error}", name=error.name) from error
    for module in modules:
        extend(module)


def unregister() -> None:
    """Undoes `register`. Optimizers that exist already keep working."""
    while _undo_by_module:
        _undo_by_module.popitem()[1].close()


def extend(module: Any) -> None:
    """Does one module's part of `register`."""
    if module.__name__ not in _undo_by_module:
        with ExitStack() as undo:
            EXTENSIONS[module.__name__](module, undo)
            _undo_by_module[module.__name__] = undo.pop_all()


def _extend_names(module: Any, undo: ExitStack) -> None:
    import leanadam

    names = module.OptimizerNames
    for name in leanadam.VARIANTS:
        if name not in {member.value for member in names}:
            _add_member(names, name, undo)
            continue
        vars(names(name))["__reduce_ex__"] = functools.partial(_as_text, name + _OURS)
        undo.callback(vars(names(name)).pop, "__reduce_ex__")
        if os.environ.get("LOCAL_RANK", "0") == "0":
            _log.warning("optim='%s' now means leanadam's optimizer. bitsandbytes' is still 'adamw_bnb_8bit'.", name)
    stock = names._missing_

    def missing(cls: Any, value: object) -> Any:
        return cls(name) if (name := _our_name(value)) else stock(value)

    undo.enter_context(mock.patch.object(names, "_missing_", classmethod(missing)))


def _our_name(optim: object) -> str | None:
    import leanadam

    name = str(getattr(optim, "value", optim)).removesuffix(_OURS)
    return leanadam.VARIANTS[name].name if name in leanadam.VARIANTS else None


def _as_text(text: str, protocol: int) -> tuple[type, tuple[str]]:
    """With a plain string, `training_args.bin` loads where leanadam is not installed."""
    return str, (text,)


def _add_member(names: Any, value: str, undo: ExitStack) -> None:
    member: Any = str.__new__(names, value)
    member._name_, member._value_ = value.upper(), value
    member.__reduce_ex__ = functools.partial(_as_text, value)
    for table, key in ((names._member_map_, member._name_), (names._value2member_map_, value)):
        table[key] = member
        undo.callback(table.pop, key)
    names._member_names_.append(member._name_)
    undo.callback(names._member_names_.remove, member._name_)


def _extend_trainer(module: Any, undo: ExitStack) -> None:
    import leanadam

    trainer = module.Trainer
    stock_choose, stock_train = trainer.get_optimizer_cls_and_kwargs, trainer.train

    @functools.wraps(stock_choose)
    def choose_by_name(args: Any, model: Any = None) -> Any:
        return choose(name, args, model) if (name := _our_name(args.optim)) else stock_choose(args, model)

    @functools.wraps(stock_train)
    def train(self: Any, *arguments: Any, **keywords: Any) -> Any:
        """With an optimizer in DeepSpeed's config, the Trainer never asks for one."""
        if _our_name(self.args.optim):
            under_deepspeed.keep_the_choice(self.args)
        elif isinstance(self.optimizer, leanadam.Optimizer) and not self.optimizer_cls_and_kwargs:
            under_deepspeed.refuse_built_optimizer(self.args)
        return stock_train(self, *arguments, **keywords)

    undo.enter_context(mock.patch.object(trainer, "get_optimizer_cls_and_kwargs", staticmethod(choose_by_name)))
    undo.enter_context(mock.patch.object(trainer, "train", train))
    under_fsdp.extend(module, undo)
    if hasattr(trainer, "_load_optimizer_and_scheduler"):  # private, and the patch only saves memory
        _load_onto_the_host(trainer, undo)


def _load_onto_the_host(trainer: Any, undo: ExitStack) -> None:
    """With several processes the Trainer reads all the state onto each GPU, where it may not fit."""
    import torch

    import leanadam

    stock_load, stock_torch_load = trainer._load_optimizer_and_scheduler, torch.load

    def onto_the_host(file: Any, *arguments: Any, **keywords: Any) -> Any:
        if "map_location" in keywords:
            keywords["map_location"] = "cpu"
        return stock_torch_load(file, *arguments, **keywords)

    @functools.wraps(stock_load)
    def load(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with ExitStack() as stack:
            if isinstance(getattr(self.optimizer, "optimizer", self.optimizer), leanadam.Optimizer):
                stack.enter_context(mock.patch.object(torch, "load", onto_the_host))
            return stock_load(self, *arguments, **keywords)

    undo.enter_context(mock.patch.object(trainer, "_load_optimizer_and_scheduler", load))


EXTENSIONS: dict[str, Callable[[Any, ExitStack], None]] = {
    "transformers.training_args": _extend_names,
    "transformers.trainer": _extend_trainer,
}
