"""`optimizer.state[param]`: the one owner of a parameter's state, and a dict that code written for torch can edit."""

from __future__ import annotations

import copy
import weakref
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Mapping, MutableMapping, Sequence
from itertools import chain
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

_CPU = torch.device("cpu")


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
    _step: Tensor | None = None
    _lent: Mapping[str, weakref.ref[_CodedMoment]] = {}
    """What is behind the coded moments that it has handed out."""
    claim: Callable[[], None] = staticmethod(lambda: None)
    """Its placement's, which must come before any look at its tensors."""
    _held_pages: list[tuple[weakref.ref[Tensor], list[Tensor], int]]
    """Each page of a state dict, with the list and the place of the live page that it follows."""
    counter: array[int]
    """At `STEP` is the memory of `step`. Counting through the tensor would cost more than a small tensor's update."""
    device_count: Tensor | None = None
    """The true count, once a GPU counts the steps. `counter` is then a guess until `settle` is called."""

    def fill(
        self, stored: Stored, source: Source, shard: Shard, rule: Rule, offloaded: Collection[str], is_pooled: bool
    ) -> None:
        """Makes `stored` its state, with the source's step and other people's keys."""
        coding, counter = stored.coding, array("q", [source.step, source.step, False])
        self.stored, self.shard, self.rule, self.counter, self._is_pooled = stored, shard, rule, counter, is_pooled
        self.device_count, self._held_pages = None, []
        self.exports: list[weakref.ref[Any]] = []
        """These live while someone else holds its tensors: a state dict's `step`, or a value that has been replaced."""
        step = self._step_tensor()
        if (held := super().get("step")) is self._step and isinstance(held, Tensor):  # its holder sees the new count
            held.data, step = step, held
        self._step = step
        self._fixed = [step, *(stored.tensors[spec.name] for spec in coding.specs if not spec.resizes)]
        self._addresses = [tensor.data_ptr() for tensor in self._fixed]
        shown: dict[str, Any] = {"step": step}
        if not coding.format.is_dense:
            shown["marks"] = PackedMarks.showing(Packed(stored, counter))
        for name in (spec.name for spec in coding.moment_specs):
            shown[name] = value = stored.tensors[name]
            if isinstance(held := super().get(name), StandIn) and name in offloaded and unwrapped(held) is value:
                shown[name] = held
            elif name in offloaded:
                shown[name] = Kept(value, self.claim).on(stored.device) if coding.format.is_dense else Offloaded(value)
        super().clear()
        super().update({**shown, **source.others})
        for moment in filter(None, map(self._lent_moment, self._lent)):
            moment.follow(self)

    def is_intact(self) -> bool:
        """Whether it is as the last step, or `fill`, left it."""
        return self.are_intact([self])

    @staticmethod
    def are_intact(entries: Sequence[ParamState]) -> bool:
        """With hundreds of small tensors, a call for each would take longer than their update."""
        counters = array("q", b"".join([entry.counter for entry in entries]))
        if counters[STEP::3] != counters[COUNT::3] or any(counters[EDITED::3]):
            return False
        addresses = [tensor.data_ptr() for entry in entries for tensor in entry._fixed]
        return addresses == list(chain.from_iterable([entry._addresses for entry in entries]))

    @staticmethod
    def count_step(entries: Iterable[ParamState]) -> None:
        for entry in entries:
            counter = entry.counter
            counter[STEP] = counter[COUNT] = counter[COUNT] + 1
            if entry._held_pages:
                entry._follow_pages()

    def settle(self) -> None:
        """Waits for the device, if the count is there."""
        if self.device_count is not None:
            counter, count = self.counter, int(self.device_count)
            counter[STEP], counter[COUNT] = count if counter[STEP] == counter[COUNT] else counter[STEP], count

    def recall_count(self) -> None:
        """From now on the host counts."""
        self.settle()
        self.device_count = None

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

    def export_pages(self, name: str) -> tuple[Tensor, ...]:
        """In a tuple, which torch.distributed.checkpoint saves as one value of any size. Each follows the live page."""
        assert self.stored
        self._follow_pages()
        pages = self.stored.tensors[name]
        held = tuple(page.data for page in pages)
        self._held_pages += [(weakref.ref(page), pages, place) for place, page in enumerate(held)]
        return held

    def __getitem__(self, key: str) -> Any:
        if key in ("step", "marks"):
            self.settle()
        return super().__getitem__(key)

    def items(self) -> Any:
        self.settle()
        return super().items()

    def values(self) -> Any:
        self.settle()
        return super().values()

    def __missing__(self, key: str) -> Any:
        if self.stored and key in self._coded_moments():
            moment = self._lent_moment(key) or _CodedMoment(self, key, self.stored)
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

    def __setitem__(self, key: str, value: Any) -> None:
        old, keeper = super().get(key), getattr(value, "keeper", None)
        if value is old is not None or (keeper and keeper is self._lent_moment(key) and value.is_whole):
            return  # as after `entry[key] *= 0`, or a move to where it is
        if self.stored and key in self and key in self._code_names() and not _is_like(value, unwrapped(old)):
            if not (value is None or (isinstance(value, Tensor) and not value.any())):
                raise ValueError(f"'{key}' holds codes, not moments. {way_out(self.stored.coding)}.")
            self._zero(name for spec in self.stored.coding.specs if spec.name == key for name in spec.moments)
            return
        if key in MARKS and type(value) is not int:
            raise ValueError(f"A checkpoint's entry has leanadam's own '{key}', so yours would be lost: rename it.")
        value = value.clone() if isinstance(keeper, _CodedMoment) else value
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

    # dict's own would pass over the methods above.
    get, popitem = Mapping.get, MutableMapping.popitem  # type: ignore[assignment]
    setdefault, update = MutableMapping.setdefault, MutableMapping.update

    def _step_tensor(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.frombuffer(self.counter, dtype=torch.int64, count=1, offset=8 * STEP).view(()).data

    def _follow_pages(self) -> None:
        self._held_pages = [each for each in self._held_pages if each[0]() is not None]
        for reference, pages, place in self._held_pages:
            if (held := reference()) is not None:
                held.data = pages[place]

    def _saved_keys(self) -> list[str]:
        if not (self.stored and self):
            return list(super().keys())
        return [*self.others(), "step", *(spec.name for spec in self.stored.coding.specs), *MARKS]

    def _lent_moment(self, name: str) -> _CodedMoment | None:
        return self._lent[name]() if name in self._lent else None

    def _let_go(self, key: Any) -> None:
        """Before a value is replaced or deleted. As in torch, whoever holds it keeps what it was."""
        if not self._is_own(key):
            return
        self._step = None if key == "step" else self._step
        if moment := self._lent_moment(key):
            moment.detach()
            self._lent = {name: each for name, each in self._lent.items() if name != key}
        self.mark_edited()
        if (
            self.stored
            and self._is_pooled
            and isinstance(old := super().get(key), Tensor)
            and key in self.stored.tensors
        ):
            self.exports.append(weakref.ref(getattr(old, "keeper", old)))
            self.stored = self.stored._replace(tensors={**self.stored.tensors, key: self.stored.tensors[key].data})

    def _is_own(self, key: Any) -> bool:
        if self.stored is None:
            return False
        declared = (spec.name for spec in self.stored.coding.specs)
        return key in ("step", "marks", *MARKS, *declared) or any(key in buffer.names for buffer in self.rule.buffers)

    def _coded_moments(self) -> tuple[str, ...]:
        return self.stored.coding.names if self.stored and super().__contains__("marks") else ()

    def _extra_bits(self) -> Mapping[str, Any]:
        self.claim()
        return self.stored.without_moments().tensors if self.stored and self else {}

    def _code_names(self) -> list[str]:
        return [spec.name for spec in self.stored.coding.moment_specs] if self.stored and self._coded_moments() else []

    def _zero(self, names: Iterable[str]) -> None:
        for name in names:
            assert self.stored
            self._let_go(name)
            _CodedMoment(self, name, self.stored).write(torch.zeros((), device=_CPU))


class _CodedMoment(Kept):
    """Decodes a moment for each read, until it is written to or replaced. From then on it keeps values on the host."""

    def __init__(self, entry: ParamState, name: str, stored: Stored) -> None:
        self._name, self._device = name, stored.device
        self._zeros = torch.zeros((), dtype=stored.coding.moment_dtype, device=_CPU).expand(stored.layout.shape)
        self.follow(entry)

    def follow(self, entry: ParamState) -> None:
        super().__init__(self._zeros)
        self._entry: ParamState | None = entry

    def detach(self) -> None:
        self.values, self._entry = self.as_kept(), None

    def stand_in(self) -> StandIn:
        return self.on(self._device)

    def as_kept(self) -> Tensor:
        return self.values if self._entry is None else self.read(_CPU)

    def read(self, device: torch.device) -> Tensor:
        if (entry := self._entry) is None:
            return super().read(device)
        entry.claim()
        with torch.inference_mode(False):
            values = torch.zeros(self._zeros.shape, dtype=self._zeros.dtype, device=device)
        if (dense := dict.get(entry, self._name)) is not None:  # its group has changed format
            return values.copy_(unwrapped(dense))
        decode_into({self._name: values}, read_codes(dict(entry), entry.shard, entry.rule, values))
        return values

    def write(self, values: Tensor) -> None:
        with torch.inference_mode(False):
            self.values = values.cpu() if values.any() else self._zeros  # a reset takes no memory
        if (entry := self._entry) is not None:
            entry.mark_edited()
            dict.__setitem__(entry, self._name, self.stand_in())
            self._entry = None


def _is_like(value: Any, old: Any) -> bool:
    """Whether it could be the old value on another device, or that of another step."""
    value = unwrapped(value)
    if isinstance(old, Tensor):
        return isinstance(value, Tensor) and (value.dtype, value.shape) == (old.dtype, old.shape)
    return isinstance(value, list | tuple)
