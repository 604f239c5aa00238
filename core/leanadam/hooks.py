"""The hooks through which an optimizer takes gradients as they appear. A parameter has at most one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle


class Hooks:
    """They last as long as this object, and don't keep `take`'s alive."""

    def __init__(self, take: Callable[[Tensor], None]) -> None:
        self._take = weakref.WeakMethod(take)
        self._handles: dict[Tensor, RemovableHandle] = {}
        self._lost_to: weakref.WeakSet[Hooks] = weakref.WeakSet()
        weakref.finalize(self, _remove, self._handles)
        _ALL.add(self)

    @property
    def owner(self) -> Any:
        return getattr(self._take(), "__self__", None)

    def attach(self, params: Iterable[Tensor]) -> None:
        """To these, and no others."""
        wanted, take = dict.fromkeys(params), self._take
        if any(param in other._handles for other in self._lost_to for param in wanted):
            raise RuntimeError("A newer optimizer takes these parameters' gradients, so this one would get none.")
        for other in detach(param for param in wanted if param not in self._handles):
            other._lost_to.add(self)
        for param in [param for param in self._handles if param not in wanted]:
            self._handles.pop(param).remove()

        def hook(param: Tensor) -> None:
            if method := take():
                method(param)

        for param in wanted:
            if param not in self._handles:
                self._handles[param] = param.register_post_accumulate_grad_hook(hook)

    def count(self) -> int:
        return len(self._handles)


_ALL: weakref.WeakSet[Hooks] = weakref.WeakSet()


def owners() -> list[Any]:
    return [owner for hooks in list(_ALL) if (owner := hooks.owner) is not None]


def detach(params: Iterable[Tensor]) -> set[Hooks]:
    """An optimizer that has been replaced, and not yet collected, must not take its successor's gradients."""
    everyone, losers = list(_ALL), set()
    for param in params if everyone else ():
        for hooks in everyone:
            if handle := hooks._handles.pop(param, None):
                handle.remove()
                losers.add(hooks)
    return losers


def _remove(handles: dict[Tensor, RemovableHandle]) -> None:
    while handles:
        handles.popitem()[1].remove()
