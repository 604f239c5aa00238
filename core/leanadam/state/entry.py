"""`optimizer.state[param]`: the one owner of a parameter's state, and a dict that code written for torch can edit."""

from __future__ import annotations

import copy
import operator
import weakref
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.formats.coding import Storage
from leanadam.formats.stored import Stored
from leanadam.rules import Rule
from leanadam.state.callers import is_listed_for_distributed_checkpoint
from leanadam.state.convert import decode_into
from leanadam.state.live import read_codes, way_out
from leanadam.state.marks import MARKS, marks
from leanadam.state.shown import COUNT, EDITED, STEP, Kept, Offloaded, Packed, PackedMarks, unwrapped
from leanadam.state.source import Source
from leanadam.tensors.shards import Shard
from leanadam.tensors.stand_in import StandIn

_address = operator.methodcaller("data_ptr")


class Purpose(NamedTuple):
    """What an entry was made ready for."""

    table: object
    storage: Storage
    seed: int
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]


class ParamState(dict[str, Any]):
    """Dense state has torch's keys and no others. Coded state has `step`, `marks` and its stored tensors.

    It also answers to keys that it doesn't list: coded moments, by torch's names, and the weights' extra bits. A write
    to any of its keys only marks it as edited. The state table reads it anew at its next use.
    """

    stored: Stored | None = None
    """Once it is edited, it may have only the extra bits."""
    purpose: Purpose | None = None
    counter: array[int]
    """At `STEP` is the memory of `step`. Counting through the tensor would cost more than a small tensor's update."""

    def fill(
        self, stored: Stored, source: Source, shard: Shard, rule: Rule, offloaded: Collection[str], is_pooled: bool
    ) -> None:
        """Makes `stored` its state, with the source's step and other people's keys."""
        coding, counter = stored.coding, array("q", [source.step, source.step, False])
        self.stored, self.shard, self.rule, self.counter, self._is_pooled = stored, shard, rule, counter, is_pooled
        self.exports: list[weakref.ref[Tensor]] = []
        """The `step` tensors of the state dicts that share its tensors, which tell whether any is still held."""
        self._fixed = [stored.tensors[spec.name] for spec in coding.specs if not spec.resizes]
        self._addresses = list(map(_address, self._fixed))
        shown: dict[str, Any] = {"step": self._step_tensor()}
        if not coding.format.is_dense:
            shown["marks"] = PackedMarks.showing(Packed(stored, counter))
        for name in (spec.name for spec in coding.moment_specs):
            shown[name] = value = stored.tensors[name]
            if name in offloaded:
                shown[name] = Kept(value).on(stored.device) if coding.format.is_dense else Offloaded(value)
        super().clear()
        super().update({**shown, **source.others})

    def is_intact(self) -> bool:
        """Whether it is as the last step, or `fill`, left it."""
        counter = self.counter
        is_counted = counter[STEP] == counter[COUNT] and not counter[EDITED]
        return is_counted and self._addresses == list(map(_address, self._fixed))

    def count_step(self) -> None:
        self.counter[STEP] = self.counter[COUNT] = self.counter[COUNT] + 1

    def mark_edited(self) -> None:
        """It lets go of its moments, so that a tensor which the user has replaced is freed. Pooled ones are reused."""
        if self.stored:
            self.counter[EDITED], self._fixed = True, []
            self.stored = self.stored if self._is_pooled else self.stored.without_moments()

    def others(self) -> dict[Any, Any]:
        return {key: value for key, value in self.items() if not self._is_own(key)}

    def export_step(self) -> Tensor:
        step = self._step_tensor()
        self.exports = [*(export for export in self.exports if export() is not None), weakref.ref(step)]
        return step

    def __missing__(self, key: str) -> Any:
        if self.stored and key in self._coded_moments():
            stored = self.stored
            return StandIn.of(_CodedMoment(self, key), stored.layout.shape, stored.coding.moment_dtype, stored.device)
        return {**(marks(self.stored) if self.stored and self else {}), **self._extra_bits()}[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._coded_moments() or key in self._extra_bits()

    def __iter__(self) -> Iterator[str]:
        if self.stored and self and is_listed_for_distributed_checkpoint():
            return iter([*self.others(), "step", *(spec.name for spec in self.stored.coding.specs), *MARKS])
        return super().__iter__()

    def __setitem__(self, key: str, value: Any) -> None:
        old, keeper = super().get(key), getattr(value, "keeper", None)
        if value is old is not None or (keeper == _CodedMoment(self, key) and value.outline._base is None):
            return  # as after `entry[key] *= 0`, or a move to where it is
        if self.stored and key in self and key in self._code_names() and not _is_like(value, unwrapped(old)):
            if not (value is None or (isinstance(value, Tensor) and not value.any())):
                raise ValueError(f"'{key}' holds codes, not moments. {way_out(self.stored.coding)}.")
            self._zero(name for spec in self.stored.coding.specs if spec.name == key for name in spec.moments)
            return
        if self._is_own(key):
            self.mark_edited()
        super().__setitem__(key, value.clone() if isinstance(keeper, _CodedMoment) else value)

    def __delitem__(self, key: str) -> None:
        if key in self._coded_moments():
            self._zero([key])
        elif key in self._extra_bits().keys() - self.keys():
            self[key].zero_()
        else:
            if self._is_own(key):
                self.mark_edited()
            super().__delitem__(key)

    def pop(self, key: str, *default: Any) -> Any:
        if key not in self:
            return super().pop(key, *default)
        value = self[key] if super().__contains__(key) else self[key].clone()
        del self[key]
        return value

    def clear(self) -> None:
        self.mark_edited()
        super().clear()

    def __ior__(self, other: Any) -> ParamState:  # type: ignore[override, misc]
        self.update(other)
        return self

    def as_saved(self) -> dict[str, Any]:
        """Laid out as in a checkpoint, for those who save `optimizer.state` itself."""
        if not (self.stored and self.is_intact()):
            return dict(self)
        return {**self.others(), "step": self._step_tensor(), **self.stored.tensors, **marks(self.stored)}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.as_saved(),)

    def __copy__(self) -> dict[str, Any]:
        return dict(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        if not (self.stored and self.is_intact()):
            return copy.deepcopy(dict(self), memo)
        twin, source = ParamState(), Source(self.counter[COUNT], others=copy.deepcopy(self.others(), memo))
        offloaded = [key for key, value in self.items() if isinstance(value, Offloaded | StandIn)]
        twin.fill(self.stored.map(Tensor.clone), source, self.shard, self.rule, offloaded, is_pooled=False)
        return twin

    # dict's own would pass over the methods above.
    get, popitem = Mapping.get, MutableMapping.popitem  # type: ignore[assignment]
    setdefault, update = MutableMapping.setdefault, MutableMapping.update

    def _step_tensor(self) -> Tensor:
        return torch.frombuffer(self.counter, dtype=torch.int64, count=1, offset=8 * STEP).view(())

    def _is_own(self, key: Any) -> bool:
        if self.stored is None:
            return False
        declared = (spec.name for spec in self.stored.coding.specs)
        return key in ("step", "marks", *MARKS, *declared) or any(key in buffer.names for buffer in self.rule.buffers)

    def _coded_moments(self) -> tuple[str, ...]:
        return self.stored.coding.names if self.stored and super().__contains__("marks") else ()

    def _extra_bits(self) -> Mapping[str, Any]:
        return self.stored.without_moments().tensors if self.stored and self else {}

    def _code_names(self) -> list[str]:
        return [spec.name for spec in self.stored.coding.moment_specs] if self.stored and self._coded_moments() else []

    def _zero(self, names: Iterable[str]) -> None:
        for name in names:
            _CodedMoment(self, name).keep(torch.zeros((), device="cpu"))


class _CodedMoment:
    """Decodes a moment for each read. A write is kept on the host, and encoded at the entry's next use."""

    def __init__(self, entry: ParamState, name: str) -> None:
        self._entry, self._name = entry, name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CodedMoment) and self._entry is other._entry and self._name == other._name

    def read(self, device: torch.device) -> Tensor:
        entry, stored = self._entry, self._entry.stored
        assert stored
        values = torch.zeros(stored.layout.shape, dtype=stored.coding.moment_dtype, device=device)
        if (assigned := dict.get(entry, self._name)) is not None:
            return values.copy_(unwrapped(assigned))
        decode_into({self._name: values}, read_codes(dict(entry), entry.shard, entry.rule, values))
        return values

    def write(self, values: Tensor) -> None:
        self.keep(values.cpu() if values.any() else torch.zeros((), device="cpu"))  # a reset takes no memory

    def keep(self, values: Tensor) -> None:
        stored = self._entry.stored
        assert stored
        self._entry[self._name] = Kept(values.expand(stored.layout.shape)).on(stored.device)


def _is_like(value: Any, old: Any) -> bool:
    """Whether it could be the old value on another device, or that of another step."""
    value = unwrapped(value)
    if isinstance(old, Tensor):
        return isinstance(value, Tensor) and (value.dtype, value.shape) == (old.dtype, old.shape)
    return isinstance(value, list | tuple)
