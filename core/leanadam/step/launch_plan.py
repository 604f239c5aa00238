"""Which parameters take part in a step, and in which batches: worked out once, and then only compared.

With thousands of small tensors, as under LoRA, checking each in Python takes longer than updating it. So a step asks
whether anything that was checked has changed, in loops that run in C, and checks afresh only if it has.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, TypeVar

from torch import Tensor

from leanadam.backends import Backends
from leanadam.formats.coding import Coding
from leanadam.gradients import GradOf, refuse_gradient
from leanadam.options.groups import GroupOptions, Member
from leanadam.placement import Placement
from leanadam.state.entry import ParamState
from leanadam.state.sharing import SharingCheck
from leanadam.state.table import Arrival, State, StateTable
from leanadam.step.batch import Batch, Options
from leanadam.step.transform import Chunk, chunks_of
from leanadam.tensors.shards import is_distributed, local
from leanadam.tensors.subclasses import is_subclass

_Item = TypeVar("_Item")

_param_traits = operator.attrgetter("dtype", "device", "shape")  # which torch holds a gradient to
_grad_traits = operator.attrgetter("dtype", "layout")


class LaunchPlan:
    """Making one raises every refusal and changes nothing. Once admitted, it holds on to no gradient and no state."""

    def __init__(
        self,
        among: Iterable[Member],
        grad_of: GradOf,
        options: Options,
        state: State,
        table: StateTable,
        backends: Backends,
        placement: Placement,
    ) -> None:
        self.params: list[Tensor] = []
        self.codings: set[Coding] = set()
        self._arrivals: list[Arrival] = []
        self._batches: dict[object, tuple[Batch, list[int]]] = {}
        """With the places of its parameters among all."""
        sharing, in_groups = SharingCheck(), dict[tuple[Coding, int], None]()
        for member, grad in ((member, grad) for member in among if (grad := grad_of(member.param)) is not None):
            param, own = member.param, options[member.group_number]
            refuse_gradient(member, grad)
            stored = table.check(member, own, entry := state.get(param))
            sharing.add(member, entry, stored.source.stored if isinstance(stored, Arrival) else stored)
            if isinstance(stored, Arrival):
                self._arrivals.append(stored)
                stored = stored.target
            self.codings.add(stored.coding)
            in_groups[stored.coding, member.group_number] = None
            with member.named_in_errors():
                if transform := own.transform:
                    Chunk(transform, param)  # which refuses what it can't take
                device, is_special = placement.updates_on(param.device), is_subclass(local(param))
                rule = own.rule.keeping(stored.coding.buffers)
                backend = backends.choose(device, rule, stored.coding, param.dtype, grad.dtype, is_special)
            kind = rule, backend, param.device, is_distributed(param), is_special or is_subclass(local(grad))
            key = len(self.params) if kind[-1] else kind
            batch, places = self._batches.get(key) or self._batches.setdefault(key, (Batch(*kind, backends), []))
            batch.params.append(param)
            batch.group_numbers.append(member.group_number)
            places.append(len(self.params))
            self.params.append(param)
        transforms = {number: transform for number, each in options.items() if (transform := each.transform)}
        for batch, _ in self._batches.values():
            if batch.group_numbers[0] in transforms:
                batch.chunks = chunks_of(
                    zip(batch.params, map(transforms.__getitem__, batch.group_numbers), strict=True)
                )
        for coding, number in in_groups:
            _warn_of_gain(coding, options[number])
        self._traits = list(self._take_traits(options, list(map(grad_of, self.params))))
        self._counters: list[object] | None = None

    def batches(self, *lists: Sequence[_Item]) -> Iterator[tuple[Any, ...]]:
        """Each batch, with its part of each of these lists, which have an item for each parameter."""
        for batch, places in self._batches.values():
            yield batch, *(each if len(self._batches) == 1 else [each[place] for place in places] for each in lists)

    def has_arrivals(self) -> bool:
        """Whether `admit` has any state to allocate or convert."""
        return bool(self._arrivals)

    def admit(self, state: State, table: StateTable) -> list[ParamState]:
        """Allocates or converts whatever state needs it, and returns each parameter's entry."""
        if self._arrivals:
            table.admit(self._arrivals, state)
        entries = list(map(state.__getitem__, self.params))
        self._counters = [entry.counter for entry in entries]
        return entries

    def current_entries(self, state: State) -> list[ParamState] | None:
        """The parameters' entries, if they are as the last step left them."""
        entries: list[Any] = list(map(state.get, self.params))
        counters = map(getattr, entries, repeat("counter"), repeat(None))
        are_same = self._counters is not None and all(map(operator.is_, counters, self._counters))
        return entries if are_same and ParamState.are_intact(entries) else None

    def fits(self, options: Options, grads: Sequence[Tensor]) -> bool:
        """Whether the options, the parameters and their gradients are of the kinds that were checked."""
        # One at a time, so that each is freed before it can set off a garbage collection.
        return all(map(operator.eq, self._take_traits(options, grads), self._traits))

    def _take_traits(self, options: Options, grads: Sequence[Tensor]) -> Iterator[object]:
        kinds = [(each.rule, each.storage, each.seed, each.transform) for each in options.values()]
        return chain([kinds], map(_param_traits, self.params), map(_grad_traits, grads))


def _warn_of_gain(coding: Coding, options: GroupOptions) -> None:
    options.rule.warn_of_format(coding.format.name, options.hyperparameters)
    for buffer in coding.buffers:
        if gain := coding.format.known_gain(buffer):
            warnings.warn(
                f"With {buffer.option}=True, the rounding noise of state='{coding.format.name}' builds up: by step "
                f"20,000, steps are about {gain} times as long as with fp32 state. Use state='int8' or a wider format.",
                stacklevel=2,
            )
