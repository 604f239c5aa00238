"""The side of an entry of `optimizer.state` that a step sees: its tensors, its count, and whether either was edited."""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from leanadam.formats.stored import Stored
from leanadam.rules import Rule
from leanadam.state.shown import COUNT, EDITED, STEP
from leanadam.tensors.shards import Shard


class Owner(dict[str, Any]):
    """Owns one parameter's state. `ParamState` adds the keys that users see."""

    stored: Stored | None = None
    """Once it is edited, it may have only the extra bits."""
    claim: Callable[[], None] = staticmethod(lambda: None)
    """Its placement's, which must come before any look at its tensors."""
    counter: array[int]
    """At `STEP` is the memory of `step`. Counting through the tensor would cost more than a small tensor's update."""
    device_count: Tensor | None = None
    """The true count, once a GPU counts the steps. `counter` is then a guess until `settle` is called."""
    exports: Sequence[weakref.ref[Any]] = ()
    """These live while someone else holds its tensors: a state dict's `step`, or a value that has been replaced."""
    _step: Tensor | None = None
    _held_pages: list[tuple[weakref.ref[Tensor], list[Tensor], int]]
    """Each page of a state dict, with the list and the place of the live page that it follows."""

    def own(self, stored: Stored, count: int, shard: Shard, rule: Rule, is_pooled: bool) -> None:
        """Makes `stored` its state, as `count` steps left it."""
        self.stored, self.shard, self.rule, self._is_pooled = stored, shard, rule, is_pooled
        self.counter, self.device_count = array("q", [count, count, False]), None
        self.exports, self._held_pages = (), []
        step, held = self._step_tensor(), dict.get(self, "step")
        if held is self._step and isinstance(held, Tensor):  # whoever holds it sees the new count
            held.data, step = step, held
        self._step = step
        self._fixed = [step, *(stored.tensors[each.name] for each in stored.coding.specs if not each.resizes)]
        self._addresses = [tensor.data_ptr() for tensor in self._fixed]

    # Edits.

    def is_intact(self) -> bool:
        """Whether it has state, which is as the last step, or `own`, left it."""
        return self.stored is not None and self.are_intact([self])

    @staticmethod
    def are_intact(entries: Sequence[Owner]) -> bool:
        """With hundreds of small tensors, a call for each would take longer than their update."""
        counters = array("q", b"".join([entry.counter for entry in entries]))
        if counters[STEP::3] != counters[COUNT::3] or any(counters[EDITED::3]):
            return False
        addresses = [tensor.data_ptr() for entry in entries for tensor in entry._fixed]
        return addresses == list(chain.from_iterable([entry._addresses for entry in entries]))

    def mark_edited(self) -> None:
        """It lets go of its moments, so that a tensor which the user has replaced is freed. Pooled ones are reused."""
        if self.stored:
            self.counter[EDITED], self._fixed = True, []
            self.stored = self.stored if self._is_pooled else self.stored.without_moments()

    def give_up(self, key: str) -> None:
        """Before one of its own values is replaced or deleted. As in torch, whoever holds it keeps what it was."""
        self.mark_edited()
        old = dict.get(self, key)
        if key == "step":
            self._step = None
        elif self.stored and self._is_pooled and key in self.stored.tensors and isinstance(old, Tensor):
            # The memory is still the pool's. Through an alias of it, the user's references become the only ones to
            # the old tensor, so `is_exported` can tell when the memory may be overwritten.
            self.exports = [*self.exports, weakref.ref(getattr(old, "keeper", old))]
            self.stored = self.stored._replace(tensors={**self.stored.tensors, key: self.stored.tensors[key].data})

    # The count.

    @staticmethod
    def count_step(entries: Iterable[Owner]) -> None:
        for entry in entries:
            counter = entry.counter
            counter[STEP] = counter[COUNT] = counter[COUNT] + 1
            if entry._held_pages:
                entry._follow_pages()

    def settle(self) -> None:
        """Waits for the device, if the count is there. A `step` that the user has set stays."""
        if self.device_count is not None:
            counter, count = self.counter, int(self.device_count)
            if counter[STEP] == counter[COUNT]:
                counter[STEP] = count
            counter[COUNT] = count

    def recall_count(self) -> None:
        """From now on the host counts."""
        self.settle()
        self.device_count = None

    def _step_tensor(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.frombuffer(self.counter, dtype=torch.int64, count=1, offset=8 * STEP).view(()).data

    # State dicts, which share its tensors.

    def is_exported(self) -> bool:
        return any(export() is not None for export in self.exports)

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

    def _follow_pages(self) -> None:
        self._held_pages = [each for each in self._held_pages if each[0]() is not None]
        for reference, pages, place in self._held_pages:
            if (held := reference()) is not None:
                held.data = pages[place]


def is_intact(entry: object) -> bool:
    """Of whatever is in `optimizer.state`."""
    return isinstance(entry, Owner) and entry.is_intact()
