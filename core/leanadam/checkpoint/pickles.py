"""Reads and writes a checkpoint's pickle, without importing or calling anything that it names.

Trainers save more than tensors: argument namespaces, arrays, deques, the user's own classes. `weights_only=True`
refuses those. Here every name in the pickle becomes an `Opaque`, and a call of one only records the call, so that the
same instructions can be written back. The few things that must be understood, such as tensors, are built by the
functions in `_BUILDERS`. Nothing callable ever reaches the unpickler's stack.

torch takes this module as its `pickle_module`, and uses `Unpickler`, `load` and `Pickler`.
"""

from __future__ import annotations

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterator, MutableMapping
from typing import IO, Any, ClassVar

import torch
from torch import Tensor

_DTYPES = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_NUMPY_FLOATS = {"f2": "e", "f4": "f", "f8": "d"}  # as `struct` calls them


class UnsupportedError(ValueError):
    """The file may well be sound, but holds something that can't be read here."""


class Opaque:
    """An object that was not built: the instruction that would make it, and those that would then fill it."""

    __name__ = "Opaque"  # torch asks for it, where its old format holds a module's class

    def __init__(self, opcode: bytes, *operands: Any) -> None:
        self.opcode, self.operands = opcode, operands
        self.changes: list[tuple[bytes, tuple[Any, ...]]] = []

    @property
    def name(self) -> str:
        """Its own if it is a class or a function, and else that of what makes it."""
        return ".".join(self.operands) if self.opcode == pickle.GLOBAL else self.operands[0].name

    def __repr__(self) -> str:
        return f"<{self.name}>"


class _OpaqueDict(Opaque, MutableMapping[Any, Any]):
    """A subclass of dict, such as a defaultdict. An optimizer may be among its items."""

    def _items(self) -> dict[Any, Any]:
        items: dict[Any, Any] = vars(self).setdefault("contents", {})
        return items

    def __getitem__(self, key: Any) -> Any:
        return self._items()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._items()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._items()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())


class _Recorded:
    """A stand-in that can be used as a value, and is written back as the call that it stands for."""

    call: Opaque


class _NumpyFloat(_Recorded, float):
    """A schedule that is computed with numpy leaves one in `lr`."""


class _TorchaoState(_Recorded, Tensor):
    """Its codes and scales are read from its attributes."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **keywords: Any) -> Any:
        raise ValueError(f"a {cls.__name__} is where a plain tensor belongs: the checkpoint is damaged")


def _tensor_subclass(make: Opaque, kind: Opaque, arguments: tuple[Any, ...], attributes: Any) -> Tensor | None:
    if kind.name.endswith(".DTensor"):
        raise UnsupportedError("It holds one rank's DTensors. Save through torch.distributed.checkpoint.")
    if kind.name.startswith("torchao.") and ".OptimState" in kind.name:
        subclass = type(kind.operands[1], (_TorchaoState,), {})
        tensor: Any = Tensor._make_wrapper_subclass(subclass, arguments[2], dtype=_DTYPES[arguments[1].name])
    elif kind.name == "torch.Tensor" and isinstance(attributes, dict):
        tensor = _called(make, arguments)
    else:
        return None
    if not isinstance(tensor, Tensor):
        return None
    vars(tensor).update(attributes)
    return tensor


def _tensor_of_newer_dtype(*arguments: Any) -> Any:
    with_dtype = (*arguments[:6], _DTYPES[arguments[6].name], *arguments[7:])
    return torch._utils._rebuild_tensor_v3(*with_dtype)


def _parameter(data: Any, requires_grad: bool, hooks: Any, attributes: Any = None) -> Tensor | None:
    if type(data) is not Tensor or not isinstance(attributes, dict | None):
        return None
    parameter = torch.nn.Parameter(data, requires_grad)
    vars(parameter).update(attributes or {})
    return parameter


def _numpy_scalar(dtype: Opaque, data: Any) -> float | None:
    code = _NUMPY_FLOATS.get(dtype.operands[1][0])
    return None if code is None else _NumpyFloat(*struct.unpack(dtype.changes[0][1][0][1] + code, data))


# Each takes the arguments of the call that it replaces, and returns `None` to leave that call opaque.
_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_of_newer_dtype,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *where: tensor,  # as XLA's are saved
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _tensor_subclass,
    "torch.Size": torch.Size,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, encoding: text.encode("latin1") if encoding == "latin1" else None,  # bytes
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}


def _called(callee: Opaque, arguments: tuple[Any, ...]) -> Any:
    name = callee.name if callee.opcode == pickle.GLOBAL else ""
    call = (_OpaqueDict if name == "collections.defaultdict" else Opaque)(pickle.REDUCE, callee, arguments)
    value = _BUILDERS[name](*arguments) if name in _BUILDERS else None
    if isinstance(value, _Recorded):
        value.call = call
    return call if value is None else value


class Unpickler(pickle._Unpickler):
    """Python's own, with every instruction that would call or change an object replaced."""

    stack: list[Any]
    pop_mark: Callable[[], list[Any]]
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "UntypedStorage"):  # torch looks up the typed ones itself
            return torch.serialization.StorageType("ByteStorage")
        outermost, *nested = name.split(".")
        found = Opaque(pickle.GLOBAL, module, outermost)
        for each in nested:  # as protocol 2, which is written back, spells a nested class
            found = Opaque(pickle.REDUCE, Opaque(pickle.GLOBAL, "builtins", "getattr"), (found, each))
        return found

    def _take(self, count: int | None) -> list[Any]:
        """That many values off the stack, or all since the last mark."""
        return self.pop_mark() if count is None else [self.stack.pop() for _ in range(count)][::-1]

    def _make(self, opcode: bytes, count: int) -> None:
        callee, *operands = self._take(count)
        if not isinstance(callee, Opaque):
            raise pickle.UnpicklingError(f"it calls a {type(callee).__name__}")
        self.stack.append(_called(callee, *operands) if opcode == pickle.REDUCE else Opaque(opcode, callee, *operands))

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Opaque):
            target.changes.append((pickle.BUILD, (state,)))
        elif type(target) is OrderedDict:  # a module's state dict has the attribute `_metadata`
            vars(target).update(state)
        else:
            raise pickle.UnpicklingError(f"it sets the state of a {type(target).__name__}")

    def _append(self, count: int | None) -> None:
        items, target = self._take(count), self.stack[-1]
        if isinstance(target, Opaque):
            target.changes += [(pickle.APPEND, (item,)) for item in items]
        else:
            list.extend(target, items)

    def _set_items(self, count: int | None) -> None:
        items, target = self._take(count), self.stack[-1]
        if type(target) is Opaque:  # only now is it known to be a mapping, and the pickle may refer to it already
            target.__class__ = _OpaqueDict
        if not isinstance(target, dict | _OpaqueDict):
            raise pickle.UnpicklingError(f"it sets items of a {type(target).__name__}")
        for key, value in zip(items[::2], items[1::2], strict=True):
            target[key] = value

    def _refuse(self) -> None:
        raise UnsupportedError("Its pickle is damaged, or uses protocol 0, Python 2's old classes or copyreg's codes.")

    dispatch[pickle.REDUCE[0]] = lambda self: self._make(pickle.REDUCE, 2)
    dispatch[pickle.NEWOBJ[0]] = lambda self: self._make(pickle.NEWOBJ, 2)
    dispatch[pickle.NEWOBJ_EX[0]] = lambda self: self._make(pickle.NEWOBJ_EX, 3)
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.APPEND[0]] = lambda self: self._append(1)
    dispatch[pickle.APPENDS[0]] = lambda self: self._append(None)
    dispatch[pickle.SETITEM[0]] = lambda self: self._set_items(2)
    dispatch[pickle.SETITEMS[0]] = lambda self: self._set_items(None)
    dispatch.update(
        dict.fromkeys(pickle.INST + pickle.OBJ + pickle.PERSID + pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse)
    )


def load(file: IO[bytes], encoding: str) -> Any:
    return Unpickler(file, encoding=encoding).load()


class Pickler(pickle._Pickler):
    """Writes each `Opaque` as the instructions that it was read from."""

    memo: dict[int, tuple[int, Any]]
    write: Callable[[bytes], Any]
    get: Callable[[int], bytes]
    memoize: Callable[[Any], None]

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        obj = obj.call if isinstance(obj, _Recorded) else obj
        if not isinstance(obj, Opaque) or id(obj) in self.memo:
            super().save(obj, save_persistent_id)  # type: ignore[misc]
            return
        if obj.opcode == pickle.GLOBAL:
            self.write(pickle.GLOBAL + "{}\n{}\n".format(*obj.operands).encode())
        else:
            self._instruction(obj.opcode, obj.operands)
        if id(obj) in self.memo:  # it was reached through its own arguments, and is whole already
            self.write(pickle.POP + self.get(self.memo[id(obj)][0]))
            return
        self.memoize(obj)
        for item in obj.items() if isinstance(obj, _OpaqueDict) else ():
            self._instruction(pickle.SETITEM, item)
        for opcode, operands in obj.changes:
            self._instruction(opcode, operands)

    def _instruction(self, opcode: bytes, operands: tuple[Any, ...]) -> None:
        for operand in operands:
            self.save(operand)
        self.write(opcode)
