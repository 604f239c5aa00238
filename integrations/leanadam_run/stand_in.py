"""What all the classes that stand in for another library's have in common."""

from __future__ import annotations

import functools
import inspect
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NoReturn

import torch

import leanadam
from leanadam_run import environment

_log = logging.getLogger("leanadam")
_REMEDY = "To train with that code, start the script without `leanadam run`."


def taken_over(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for an optimizer that is about to be built: the script's, and over them the command line's."""
    environment.report_take_over()
    _show_warnings()
    keywords = {"announce": True, **options, **environment.options()}
    if options.get("state_overrides") is not None:  # HF's adapter has matched the command line's names to parameters
        keywords["state_overrides"] = options["state_overrides"]
    return keywords


def report_on(optimizer: Any, options: Mapping[str, Any]) -> None:
    """Has it log what its script, which passed `options`, doesn't know to ask. HF's adapter passes `monitor` itself."""
    logs_health, steps = environment.options().get("monitor") and "monitor" not in options, 0

    def after_step(stepped: Any, *_: object) -> None:
        nonlocal steps
        steps += 1
        for name in _patched_in(stepped) if steps == 1 else ():
            _say_once(f"leanadam's step skips the {name} that the script has patched in. {_REMEDY}")
        if logs_health and (steps in (10, 100) or steps % 1000 == 0):
            _say(f"leanadam, at step {steps:,}: {stepped.health()}")

    optimizer.register_step_post_hook(torch.compiler.disable(after_step))


def say_left_alone(name: str, library: str) -> None:
    _say_once(f"leanadam can't stand in for {name}, so {library} runs it.")


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        _show_warnings()
        _log.warning(text)


_say_once = functools.cache(_say)  # some trainers build an optimizer for each parameter


def _show_warnings() -> None:
    """Even where the script has quietened the root logger: its user asked to see what runs."""
    if not _log.level and not _log.isEnabledFor(logging.WARNING):
        _log.setLevel(logging.WARNING)


class StandIn:
    """A subclass that overrides or calls the library's own methods, such as `update_step`, stays the library's.

    leanadam's step calls none of them, so it would pass over the subclass's maths in silence.
    """

    _stock: ClassVar[Any] = None
    """The class whose place it has taken, if it has."""
    _stock_methods: ClassVar[Mapping[tuple[type, str], object]] = {}
    """As `methods_of` found them then."""

    def __getattr__(self, name: str) -> NoReturn:
        is_theirs = any(name == each for _, each in self._stock_methods)
        hint = f" It belongs to the class that leanadam stands in for. {_REMEDY}" * is_theirs
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'.{hint}")

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        ours = next((base for base in cls.__mro__ if vars(base).get("_stock")), None)
        if ours is None or not issubclass(ours, StandIn):
            return
        added = [base for base in cls.__mro__ if base not in ours.__mro__]
        theirs_alone = set(dir(ours._stock)) - {*dir(ours), "param_groups"}
        if theirs_alone & {name for base in added for name in _names_in(base)}:
            for base in (base for base in added if ours in base.__bases__):
                base.__bases__ = tuple(ours._stock if each is ours else each for each in base.__bases__)


def methods_of(stock: type) -> dict[tuple[type, str], object]:
    """Those that the library defines, by their class and their name."""
    own = (base for base in stock.__mro__ if base.__module__.partition(".")[0] == stock.__module__.partition(".")[0])
    found = {(base, name): value for base in own for name, value in vars(base).items()}
    return {key: value for key, value in found.items() if callable(value) and not key[1].startswith("__")}


def _patched_in(optimizer: StandIn) -> list[str]:
    """The library's methods that have been replaced, on its classes, or added to ours or to this object."""
    methods, own = optimizer._stock_methods, set(dir(optimizer)) - set(dir(leanadam.Optimizer))
    replaced = {name for (base, name), method in methods.items() if vars(base).get(name) is not method}
    return sorted(replaced | own & {name for _, name in methods})


def _names_in(cls: type) -> Iterator[str]:
    for name, value in vars(cls).items():
        if not name.startswith("__"):
            yield name
        if inspect.isfunction(value) and inspect.isfunction(function := inspect.unwrap(value)):
            yield from function.__code__.co_names
