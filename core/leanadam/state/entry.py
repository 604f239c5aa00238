"""`optimizer.state[param]`, as a dict that code written for torch can read, edit and copy."""

from __future__ import annotations

import copy
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, KeysView, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.formats.coding import Storage
from leanadam.formats.stored import Stored
from leanadam.rules import Rule
from leanadam.state.callers import is_listed_for_distributed_checkpoint
from leanadam.state.coded_moment import CodedMoment
from leanadam.state.live import way_out
from leanadam.state.marks import MARKS, marks
from leanadam.state.owner import Owner
from leanadam.state.shown import COUNT, Kept, Offloaded, Packed, PackedMarks, unwrapped
from leanadam.state.source import Source
from leanadam.tensors.shards import Shard
from leanadam.tensors.stand_in import StandIn


class Purpose(NamedTuple):
    """What an entry was made ready for."""

    table: object
    storage: Storage
    seed: int
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]


class ParamState(Owner):
    """Dense state lists torch's keys and no others. Coded state lists `step`, `marks` and its stored tensors.

    It also answers to keys that it doesn't list: coded moments, by torch's names, and the weights' extra bits. A write
    to any of its keys only marks it as edited. The state table reads it anew at its next use.
    """

    purpose: Purpose | None = None
    _lent: Mapping[str, weakref.ref[CodedMoment]] = {}
    """What is behind the coded moments that it has handed out."""

    def fill(
        self, stored: Stored, source: Source, shard: Shard, rule: Rule, offloaded: Collection[str], is_pooled: bool
    ) -> None:
        """Makes `stored` its state, with the source's step and other people's keys."""
        self.own(stored, source.step, shard, rule, is_pooled)
        listed: dict[str, Any] = {"step": self._step}
        if not stored.coding.format.is_dense:
            listed["marks"] = PackedMarks.showing(Packed(stored, self.counter))
        for name in (spec.name for spec in stored.coding.moment_specs):
            listed[name] = self._shown_as_offloaded(stored, name) if name in offloaded else stored.tensors[name]
        super().clear()
        super().update({**listed, **source.others})
        for moment in filter(None, map(self._lent_moment, self._lent)):
            moment.follow(self)

    def others(self) -> dict[Any, Any]:
        """What users and wrappers keep in it."""
        return {key: value for key, value in self.items() if not self._is_own(key)}

    # Reading.

    def __getitem__(self, key: str) -> Any:
        if key in ("step", "marks"):
            self.settle()
        return super().__getitem__(key)

    def __missing__(self, key: str) -> Any:
        if key in self._coded_moments():
            moment = self._lent_moment(key) or CodedMoment(self, key)
            self._lent = {**self._lent, key: weakref.ref(moment)}
            return moment.stand_in()
        return {**(marks(self.stored) if self.stored and self else {}), **self._extra_bits()}[key]

    def __contains__(self, key: object) -> bool:
        unlisted = (*self._coded_moments(), *MARKS) if self._coded_moments() else ()
        return super().__contains__(key) or key in unlisted or key in self._extra_bits()

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved_keys()) if is_listed_for_distributed_checkpoint() else super().__iter__()

    def keys(self) -> Any:
        return self._saved_keys() if is_listed_for_distributed_checkpoint() else KeysView(self)

    def items(self) -> Any:
        self.settle()
        return super().items()

    def values(self) -> Any:
        self.settle()
        return super().values()

    # Editing.

    def __setitem__(self, key: str, value: Any) -> None:
        if self._has_already(key, value):
            return
        if key in MARKS and type(value) is not int:
            raise ValueError(f"A checkpoint's entry has leanadam's own '{key}', so yours would be lost: rename it.")
        if self._holds_codes(key) and not _is_like(value, unwrapped(super().get(key))):
            self._reset_codes(key, value)
            return
        if isinstance(getattr(value, "keeper", None), CodedMoment):  # or it would go on following its own entry
            value = value.clone()
        self._let_go(key)
        super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        if key in self._coded_moments():
            self._zero([key])
        elif key in self._extra_bits().keys() - super().keys():
            self[key].zero_()
        else:
            self._let_go(key)
            super().__delitem__(key)

    def pop(self, key: str, *default: Any) -> Any:
        if key not in self or key in MARKS:
            return super().pop(key, *default)
        value = self[key] if super().__contains__(key) else self[key].clone()
        del self[key]
        return value

    def clear(self) -> None:
        for key in (*self._lent, *self):
            self._let_go(key)
        super().clear()

    def __ior__(self, other: Any) -> ParamState:  # type: ignore[override, misc]
        self.update(other)
        return self

    # dict's own would pass over the methods above.
    get, popitem = Mapping.get, MutableMapping.popitem  # type: ignore[assignment]
    setdefault, update = MutableMapping.setdefault, MutableMapping.update

    # Copying.

    def as_saved(self) -> dict[str, Any]:
        """Laid out as in a checkpoint, for those who save `optimizer.state` itself."""
        if not (self.stored and self.is_intact()):
            return dict(self)
        self.claim()
        return {**self.others(), "step": self._step_tensor(), **self.stored.tensors, **marks(self.stored)}

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.as_saved().items())  # `weights_only=True` refuses a call of dict

    def __copy__(self) -> dict[str, Any]:
        return dict(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        self.claim()
        if not (self.stored and self.is_intact()):
            return copy.deepcopy(dict(self), memo)
        self.settle()
        twin, source = ParamState(), Source(self.counter[COUNT], others=copy.deepcopy(self.others(), memo))
        offloaded = [key for key, value in self.items() if isinstance(value, Offloaded | StandIn)]
        twin.fill(self.stored.map(Tensor.clone), source, self.shard, self.rule, offloaded, is_pooled=False)
        return twin

    # Its kinds of key.

    def _is_own(self, key: Any) -> bool:
        if self.stored is None:
            return False
        declared = (spec.name for spec in self.stored.coding.specs)
        return key in ("step", "marks", *MARKS, *declared) or any(key in buffer.names for buffer in self.rule.buffers)

    def _coded_moments(self) -> tuple[str, ...]:
        return self.stored.coding.names if self.stored and super().__contains__("marks") else ()

    def _holds_codes(self, key: str) -> bool:
        specs = self.stored.coding.moment_specs if self.stored and self._coded_moments() else ()
        return any(spec.name == key for spec in specs) and key in self

    def _extra_bits(self) -> Mapping[str, Any]:
        self.claim()
        return self.stored.without_moments().tensors if self.stored and self else {}

    def _saved_keys(self) -> list[str]:
        if not (self.stored and self):
            return list(super().keys())
        return [*self.others(), "step", *(spec.name for spec in self.stored.coding.specs), *MARKS]

    # Values that someone may hold.

    def _shown_as_offloaded(self, stored: Stored, name: str) -> Any:
        value, shown = stored.tensors[name], super().get(name)
        if isinstance(shown, StandIn) and unwrapped(shown) is value:
            return shown
        return Kept(value, self.claim).on(stored.device) if stored.coding.format.is_dense else Offloaded(value)

    def _lent_moment(self, name: str) -> CodedMoment | None:
        return self._lent[name]() if name in self._lent else None

    def _has_already(self, key: str, value: Any) -> bool:
        """As after `entry[key] *= 0`, or a move to the device where the value is."""
        if value is not None and value is super().get(key):
            return True
        moment = self._lent_moment(key)
        return moment is not None and getattr(value, "keeper", None) is moment and value.is_whole

    def _let_go(self, key: Any) -> None:
        """Before a value is replaced or deleted."""
        if not self._is_own(key):
            return
        if moment := self._lent_moment(key):
            moment.detach()
            self._lent = {name: each for name, each in self._lent.items() if name != key}
        self.give_up(key)

    def _reset_codes(self, key: str, value: Any) -> None:
        """`value` can't be codes. Zeros of any shape, and `None`, are how loops over an entry reset it."""
        assert self.stored
        if not (value is None or (isinstance(value, Tensor) and not value.any())):
            raise ValueError(f"'{key}' holds codes, not moments. {way_out(self.stored.coding)}.")
        self._zero(name for spec in self.stored.coding.specs if spec.name == key for name in spec.moments)

    def _zero(self, names: Iterable[str]) -> None:
        for name in names:
            self._let_go(name)
            CodedMoment(self, name).write(torch.zeros((), device="cpu"))


def _is_like(value: Any, old: Any) -> bool:
    """Whether it could be the old value on another device, or that of another step."""
    value = unwrapped(value)
    if isinstance(old, Tensor):
        return isinstance(value, Tensor) and (value.dtype, value.shape) == (old.dtype, old.shape)
    return isinstance(value, list | tuple)
