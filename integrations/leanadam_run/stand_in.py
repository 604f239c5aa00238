"""What all the classes that stand in for another library's have in common."""

from __future__ import annotations

import functools
import inspect
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from leanadam_run import environment

_log = logging.getLogger("leanadam")


def taken_over(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for an optimizer that is about to be built: the script's, and over them the command line's."""
    environment.report_take_over()
    _show_warnings()
    keywords = {"announce": True, **options, **environment.options()}
    if options.get("state_overrides"):  # HF's adapter has matched the command line's names to the model's parameters
        keywords["state_overrides"] = options["state_overrides"]
    return keywords


@functools.cache  # some trainers build an optimizer for each parameter
def say_left_alone(name: str, library: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        _show_warnings()
        _log.warning("leanadam can't stand in for %s, so %s runs it.", name, library)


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


def _names_in(cls: type) -> Iterator[str]:
    for name, value in vars(cls).items():
        if not name.startswith("__"):
            yield name
        if inspect.isfunction(value) and inspect.isfunction(function := inspect.unwrap(value)):
            yield from function.__code__.co_names
