"""How a live entry shows what is not simply a tensor on its parameter's device."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leanadam.formats.stored import Stored
from leanadam.state.marks import MARKS, VERSION, marks
from leanadam.state.values import UnreadableError
from leanadam.tensors.stand_in import StandIn

STEP, COUNT, EDITED = range(3)
"""The places in an entry's counter: the step as anyone may set it, the step that wrote its tensors, and a flag."""

WAY_OUT = "Assign whole moments under torch's names, use the optimizer's moments() and set_moments(), or state='fp32'"

_CPU = torch.device("cpu")
_PACKING = struct.Struct("<BBIBqqq")  # the marks, the seed and the step that wrote the codes


class Offloaded:
    """Codes that rest off their parameter's device. Trainers would move a tensor there."""

    __slots__ = ("value",)

    def __init__(self, value: Tensor | list[Tensor]) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "<offloaded: read it through state_dict() or moments()>"


class Kept:
    """A moment that rests on the host, behind a stand-in on its parameter's device."""

    def __init__(self, values: Tensor, claim: Callable[[], None] = lambda: None) -> None:
        self.values, self._claim = values, claim

    def on(self, device: torch.device) -> StandIn:
        return StandIn.of(self, self.values.shape, self.values.dtype, device)

    def as_kept(self) -> Tensor:
        self._claim()
        return self.values

    def read(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False):  # it may be kept, and written to later
            return self.as_kept().contiguous().to(device)

    def write(self, values: Tensor) -> None:
        self._claim()
        self.values = self.values.contiguous().copy_(values)


class Packed:
    """All that decoding needs beside the tensors, so that it travels with any copy of a coded entry.

    Each byte is a float, so that a loop over an entry's floating-point tensors can't pass over coded state in silence.
    Zeros stand for moments of zero, and any other edit is refused.
    """

    def __init__(self, stored: Stored, counter: array[int]) -> None:
        self._numbers, self._counter = (*marks(stored).values(), stored.seed), counter
        self._written: Tensor | None = None
        self.format_name = stored.coding.format.name

    def read(self, device: torch.device) -> Tensor:
        if self._written is not None:
            return self._written.to(device, copy=True)
        packed = _PACKING.pack(*self._numbers, self._counter[COUNT])
        return torch.tensor(list(packed), dtype=torch.float32, device=_CPU).to(device)

    def write(self, values: Tensor) -> None:
        unpack_marks(values)
        self._written, self._counter[EDITED] = values, True


class PackedMarks(StandIn):
    """The value of `marks`. It precedes the codes, so a loop that takes all for moments fails here, with the reason."""

    @classmethod
    def showing(cls, packed: Packed) -> StandIn:
        return cls.of(packed, (_PACKING.size,), torch.float32, _CPU)

    def share_memory_(self) -> Tensor:
        return self  # each process has the marks already

    def __getitem__(self, index: Any) -> Any:
        """Whoever cuts up every tensor of an entry would save codes that can't be read back."""
        if not isinstance(index, slice):
            return super().__getitem__(index)
        raise RuntimeError(
            f"This entry holds the codes of state='{getattr(self.keeper, 'format_name', None)}', which can't be cut "
            f"up. {WAY_OUT}. If DeepSpeed is saving it, set its elastic_checkpoint to false."
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        try:
            return super().__torch_dispatch__(op, types, args, kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            own = next(each for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, cls))
            name = getattr(own.keeper, "format_name", None)
            raise RuntimeError(f"This entry holds the codes of state='{name}', not moments. {WAY_OUT}.") from error


def unpack_marks(value: Any) -> dict[str, int] | None:
    """The marks, `seed` and `step`, or `None` if they were zeroed."""
    if value is None or (isinstance(value, Tensor) and not value.any()):
        return None
    numbers: list[Any] = value.tolist() if isinstance(value, Tensor) and value.shape == (_PACKING.size,) else [None]
    if numbers[0] != VERSION or not all(number in range(256) for number in numbers):
        raise UnreadableError("its 'marks', which say how its moments are coded, were edited")
    return dict(zip((*MARKS, "seed", "step"), _PACKING.unpack(bytes(map(int, numbers))), strict=True))


def unwrapped(value: Any) -> Any:
    """What an entry's value stands for, wherever that is."""
    if not isinstance(value, StandIn):
        return value.value if type(value) is Offloaded else value
    if isinstance(value.keeper, Kept) and value.is_whole:
        return value.keeper.as_kept()
    return value.within(value.keeper.read(_CPU))
