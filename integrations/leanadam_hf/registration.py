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
from leanadam_hf.health import logged_if_monitored
from leanadam_hf.take_over import NAMES, TORCHAO, choose_stand_in
from leanadam_run import environment

_log = logging.getLogger("leanadam_hf")
_undo_by_module: dict[str, ExitStack] = {}
_takes_over = False

# One follows a name that the Trainer has too, in a pickle. A worker's stock Trainer then shows it in its refusal.
_OURS = " (needs leanadam_hf.register())"
_TAKEN_OVER = " (needs leanadam_hf.register(take_over=True))"


def register(*, take_over: bool = False) -> None:
    """Makes every name in `leanadam.VARIANTS` an `optim=` value. Call it before building `TrainingArguments`.

    `adamw_8bit` stops meaning bitsandbytes, which stays available as `adamw_bnb_8bit`.

    Args:
        take_over: leanadam also runs the Trainer's names for bitsandbytes' AdamW and Lion, such as
            `paged_adamw_8bit`, and for torchao's AdamW, until `unregister()`.
    """
    try:
        modules = [importlib.import_module(name) for name in EXTENSIONS]
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"leanadam_hf needs leanadam's 'hf' extra: {error}", name=error.name) from error
    if take_over and not _takes_over:
        unregister()
    for module in modules:
        extend(module, take_over)


def unregister() -> None:
    """Undoes `register`. Optimizers that exist already keep working."""
    global _takes_over
    _takes_over = False
    while _undo_by_module:
        _undo_by_module.popitem()[1].close()


def extend(module: Any, take_over: bool = False) -> None:
    """Does one module's part of `register`."""
    global _takes_over
    _takes_over |= take_over or environment.is_under_run()
    if module.__name__ not in _undo_by_module:
        with ExitStack() as undo:
            EXTENSIONS[module.__name__](module, undo)
            _undo_by_module[module.__name__] = undo.pop_all()


def _extend_names(module: Any, undo: ExitStack) -> None:
    import leanadam

    names = module.OptimizerNames
    stock_names = {member.value for member in names}
    for name in leanadam.VARIANTS:
        if name not in stock_names:
            _add_member(names, name, undo)
    # Workers under `leanadam run` are taken over unasked, and its saved arguments stay as the script wrote them.
    for name in () if environment.is_under_run() else filter(_our_name, stock_names):
        vars(names(name))["__reduce_ex__"] = functools.partial(_as_text, name + (_TAKEN_OVER if _takes_over else _OURS))
        undo.callback(vars(names(name)).pop, "__reduce_ex__")
    stock = names._missing_

    def missing(cls: Any, value: object) -> Any:
        return cls(name) if (name := _our_name(value)) else stock(value)

    undo.enter_context(mock.patch.object(names, "_missing_", classmethod(missing)))


def _our_name(optim: object) -> str | None:
    import leanadam

    name = str(getattr(optim, "value", optim)).removesuffix(_OURS)
    if _takes_over and name.removesuffix(_TAKEN_OVER) in NAMES:
        return name.removesuffix(_TAKEN_OVER)
    return leanadam.VARIANTS[name].name if name in leanadam.VARIANTS else None


def _choose_ours(name: str, args: Any, model: Any) -> tuple[type, dict[str, Any]]:
    forced = environment.options()
    if _takes_over and name in NAMES:
        return choose_stand_in(name, args, model, forced)
    environment.report_take_over()
    return choose(name, args, model, forced)


def _say_if_theirs(optim: object) -> None:
    if (name := getattr(optim, "value", optim)) in NAMES and os.environ.get("RANK", "0") == "0":
        _log.warning(
            "optim='%s' trains with %s, and not with leanadam. To switch, start the script with `leanadam run`, or "
            "call leanadam_hf.register(take_over=True).",
            name,
            "torchao" if name in TORCHAO else "bitsandbytes",
        )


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
        if name := _our_name(args.optim):
            return _choose_ours(name, args, model)
        _say_if_theirs(args.optim)
        return stock_choose(args, model)

    @functools.wraps(stock_train)
    def train(self: Any, *arguments: Any, **keywords: Any) -> Any:
        """With an optimizer in DeepSpeed's config, the Trainer never asks for one."""
        if _our_name(self.args.optim):
            under_deepspeed.keep_the_choice(self.args)
        elif isinstance(self.optimizer, leanadam.Optimizer) and not self.optimizer_cls_and_kwargs:
            under_deepspeed.refuse_built_optimizer(self.args)
        with logged_if_monitored(self):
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
