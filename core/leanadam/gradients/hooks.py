"""The hooks through which an optimizer takes gradients as they appear. A parameter has at most one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle


class Hooks:
    """They last as long as this object, and don't keep `take`'s alive."""

    def __init__(self, take: Callable[[Tensor], None]) -> None:
        self._take = weakref.WeakMethod(take)
        self._handles: dict[Tensor, RemovableHandle] = {}
        weakref.finalize(self, _remove, self._handles)
        _ALL.add(self)

    @property
    def owner(self) -> Any:
        return getattr(self._take(), "__self__", None)

    def attach(self, params: Iterable[Tensor]) -> None:
        """To these, and no others."""
        wanted, take = dict.fromkeys(params), self._take
        detach([param for param in wanted if param not in self._handles])
        self.remove([param for param in self._handles if param not in wanted])

        def hook(param: Tensor) -> None:
            if method := take():
                method(param)

        for param in wanted:
            if param not in self._handles:
                self._handles[param] = param.register_post_accumulate_grad_hook(hook)

    def remove(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param in self._handles:
                self._handles.pop(param).remove()

    def count(self) -> int:
        return len(self._handles)


_ALL: weakref.WeakSet[Hooks] = weakref.WeakSet()


def owners() -> list[Any]:
    return [owner for hooks in list(_ALL) if (owner := hooks.owner) is not None]


def detach(params: Sequence[Tensor]) -> None:
    """An optimizer that has been replaced, and not yet collected, must not take its successor's gradients."""
    for hooks in list(_ALL):
        hooks.remove(params)


def _remove(handles: dict[Tensor, RemovableHandle]) -> None:
    while handles:
        handles.popitem()[1].remove()
