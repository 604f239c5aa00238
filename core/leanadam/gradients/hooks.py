"""The hooks through which an optimizer takes gradients as they appear. A parameter has at most one.

Nothing here refers to a parameter, even weakly, which `torch.utils.swap_tensors` would refuse.
"""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # `torch.compiler.disable` would import the compiler, for seconds

from leanadam.options.groups import Groups, Member, members


class Hook:
    """Also the name by which a source knows its parameter."""

    def __init__(self, take: weakref.WeakMethod[Callable[[Tensor], None]], param: Tensor) -> None:
        self.take: Callable[[], Callable[[Tensor], None] | None] = take
        self.place: tuple[int, int, str | None] = (0, 0, None)
        """The rest of its `Member`."""
        self.has_made_way = False
        self.handle = param.register_post_accumulate_grad_hook(self) if param.requires_grad else None
        self.contents = param._cdata
        self.attributes: object = None
        """A weak reference, for its callback."""

    def __call__(self, param: Tensor) -> None:
        if take := self.take():
            take(param)

    def is_on(self, param: Tensor) -> bool:
        if self.handle is None:
            return not param.requires_grad
        return self.handle.id in (param._post_accumulate_grad_hooks or ())

    def remove(self) -> None:
        if self.handle:
            self.handle.remove()


class Hooks:
    """They last as long as this object, and keep neither `take`'s nor `groups`' object alive.

    Trainers replace parameters and tell nobody. One hook that still fires is enough to notice that, through `follow`.
    When all are replaced at once, the sign is that a group's list is written or freed, or that a parameter's
    `__dict__` is freed, which a swap gives away with its contents.
    """

    def __init__(self, take: Callable[[Tensor], None], groups: Callable[[], Groups]) -> None:
        self._take, self._groups = weakref.WeakMethod(take), weakref.WeakMethod(groups)
        self._by_id: dict[int, Hook] = {}
        self._lists: list[object] = []
        self.changes = 0
        """How often a parameter has come, gone or been swapped."""
        weakref.finalize(self, _remove, self._by_id)

    @property
    def groups(self) -> Groups:
        return groups() if (groups := self._groups()) else []

    def of(self, param: Tensor) -> Hook | None:
        return self._by_id.get(id(param))

    def member(self, param: Tensor) -> Member:
        number, position, name = self._by_id[id(param)].place
        return Member(param, self.groups[number], number, position, name)

    def add_group(self, number: int) -> None:
        group, changed = self.groups[number], _weakly(self._attach_in, number)
        group["params"] = params = _Params(group["params"])
        params.changed = changed
        self._lists.append(weakref.ref(params, changed))
        self._attach_in(number, range(len(params)), reclaim=True)

    @_disable_dynamo
    def follow(self, reclaim: bool) -> None:
        """Hooks the trainable parameters as they are now. To `reclaim` takes them from a newer optimizer too."""
        gone = set(self._by_id)
        for number, group in enumerate(self.groups):
            self._attach_in(number, range(len(group["params"])), reclaim)
        for param, _, number, position, name in members(self.groups):
            if hook := self.of(param):
                hook.place = number, position, name
                gone.discard(id(param))
        for key in gone:  # left in place, since FSDP2 may be looping over that parameter's hooks
            self._by_id.pop(key).take = lambda: None
            self.changes += 1

    def _attach_in(self, number: int, indices: Iterable[int] | None = None, reclaim: bool = False) -> None:
        """With no `indices` the group's list has been replaced, and if it is the first, so may all the groups."""
        if indices is None:
            for each in range(len(self.groups)) if number == 0 else [number]:
                self._attach_in(each, range(len(self._params(each))))
            return
        params = self._params(number)
        with torch._C.DisableTorchFunctionSubclass():  # through which a lazy parameter refuses hooks
            for index in (index for index in indices if index < len(params)):
                if self._attach(param := params[index], reclaim):
                    if type(param.__dict__) is not _Attributes:
                        param.__dict__ = _Attributes(param.__dict__)
                    swapped = _weakly(self._attach_in, number, [index])
                    self._by_id[id(param)].attributes = weakref.ref(param.__dict__, swapped)

    def _attach(self, param: Tensor, reclaim: bool) -> bool:
        """Returns whether it had to be hooked."""
        hook = self.of(param)
        if hook and hook.has_made_way and not reclaim:
            return False
        if not (hook and hook.is_on(param)):
            if not (param.is_leaf and (param.requires_grad or param.grad is not None)):
                self._by_id.pop(id(param), None)
                return False
            detach([param])
            self._by_id[id(param)] = Hook(self._take, param)
        elif hook.contents != param._cdata:  # swapping leaves the hooks listed, but autograd no longer knows the list
            if hook.handle:
                param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks
            hook.contents = param._cdata
        else:
            return False
        self.changes += 1
        return True

    def _params(self, number: int) -> list[Tensor]:
        groups = self.groups
        return groups[number].get("params", []) if number < len(groups) else []


class _Params(list[Tensor]):
    """A group's parameters. A copy is a plain list."""

    changed: Callable[..., None]

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        self.changed(indices=range(len(self)) if isinstance(index, slice) else [index % len(self)])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)


class _Attributes(dict[str, Any]):
    """A dict that can be weakly referred to. A copy is of a class that loads with `weights_only=True`."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, (), None, None, iter(self.items())


def detach(params: Iterable[Tensor]) -> None:
    """An optimizer that has been replaced, and not yet collected, must not take its successor's gradients."""
    for param in params:
        for hook in list((param._post_accumulate_grad_hooks or {}).values()):
            if isinstance(hook, Hook):
                hook.has_made_way = True
                hook.remove()


def _weakly(method: Callable[..., None], *arguments: Any) -> Callable[..., None]:
    """A callback that doesn't keep the method's object alive, and ignores the reference that it may be called with."""
    return functools.partial(_call_if_alive, weakref.WeakMethod(method), arguments)


def _call_if_alive(reference: Callable[[], Any], arguments: tuple[Any, ...], *_: object, **keywords: Any) -> None:
    if method := reference():
        method(*arguments, **keywords)


def _remove(hooks: dict[int, Hook]) -> None:
    for hook in hooks.values():
        hook.remove()
