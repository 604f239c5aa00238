"""Keeps Python's signal handlers from running in the middle of an update.

A handler may save a checkpoint, as Lightning's does under SLURM, or raise, as Ctrl-C's does. Blocking the signals would
not do: any of torch's threads can receive one for the main thread.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps each value in an enum, which takes 20 times as long
import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_NUMBERS = sorted(_signal.valid_signals())
_Action = ctypes.c_int64 * 32  # room for any system's `struct sigaction`


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """The handlers of the signals that arrive within it run when it ends."""
    if threading.current_thread() is not threading.main_thread():  # where alone they run
        yield
        return
    arrived: dict[int, FrameType | None] = {}
    pairs = zip(_NUMBERS, map(_signal.getsignal, _NUMBERS), strict=True)
    handlers = {number: handler for number, handler in pairs if callable(handler)}
    with contextlib.ExitStack() as afterwards:  # which runs every callback, even if one raises
        afterwards.callback(lambda: [handlers[number](number, frame) for number, frame in arrived.items()])
        for number, handler in handlers.items():
            afterwards.callback(_set_handler, number, handler)
            _set_handler(number, arrived.__setitem__)
        yield


def _set_handler(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    """Changes only what Python calls. `signal` would also remove a C library's handler, such as faulthandler's."""
    if sys.platform == "win32":
        _signal.signal(number, handler)
        return
    _libc().sigaction(number, None, action := _Action())
    _signal.signal(number, handler)
    _libc().sigaction(number, action, None)


@functools.cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)
