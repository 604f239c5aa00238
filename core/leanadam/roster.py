"""The parameters that take part in a step, checked once and then only compared.

With thousands of small tensors, as under LoRA, checking each in Python takes longer than updating it. So a step asks
whether anything that was checked has changed, in loops that run in C, and checks afresh only if it has.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from leanadam.backends import Backend
from leanadam.options import GroupOptions
from leanadam.plans import PARAMETER_DTYPES
from leanadam.sharding import local
from leanadam.slots import Intake, Member, Slot, Slots, State, members
from leanadam.subclasses import is_subclass

Groups = Sequence[Mapping[str, Any]]

GradOf = Callable[[Tensor], Any]

_traits = operator.attrgetter("dtype", "device", "shape")  # which torch holds a gradient to
_layout = operator.attrgetter("layout")


def with_gradients(groups: Groups, grad_of: GradOf) -> Iterator[tuple[Member, Tensor]]:
    for member in members(groups):
        if (grad := grad_of(member.param)) is not None:
            if (own := member.param.grad) is not None:  # a sum on the host was checked as it was made
                refuse_gradient(member, own)
            yield member, grad


def refuse_gradient(member: Member, grad: Tensor) -> None:
    """Raises if no backend can take it."""
    if grad.layout is not torch.strided or grad.dtype not in PARAMETER_DTYPES or grad.shape != member.param.shape:
        with member.named_in_errors():
            raise RuntimeError(_gradient_fault(grad))


class Roster:
    """Making one raises every refusal and changes nothing. It holds on to no gradient and no state."""

    def __init__(
        self, groups: Groups, options: Sequence[GroupOptions], state: State, slots: Slots, grad_of: GradOf
    ) -> None:
        self._grad_of = grad_of
        self.params: list[Tensor] = []
        self.slots: list[Slot] = []
        self.group_numbers: list[int] = []
        self.batches: dict[tuple[Backend, torch.device], list[int]] = defaultdict(list)
        self.subclassed: list[int] = []
        self._intakes: list[tuple[Member, Intake]] = []
        for index, (member, grad) in enumerate(with_gradients(groups, grad_of)):
            slot = slots.find(member, state.get(member.param))
            if isinstance(slot, Intake):
                self._intakes.append((member, slot))
                slot = slot.slot
            self.params.append(member.param)
            self.slots.append(slot)
            self.group_numbers.append(member.group_number)
            if slot.subclass or is_subclass(local(grad)):
                self.subclassed.append(index)
            else:
                self.batches[slot.backend, slot.device].append(index)
        self._outline = _outline(groups, options, grad_of)
        self._traits = list(map(_traits, self.params))
        self._entries: list[object] = []

    def admit(self, state: State, slots: Slots) -> None:
        """Allocates or converts whatever state needs it."""
        if self._intakes:
            slots.admit(self._intakes, state)
        self._entries = _entries(state)

    def grads(self) -> list[Tensor]:
        return list(map(self._grad_of, self.params))

    def is_current(self, groups: Groups, options: Sequence[GroupOptions], state: State) -> bool:
        return (
            _outline(groups, options, self._grad_of) == self._outline
            and all(map(operator.eq, map(_traits, self.params), self._traits))
            and set(map(_layout, self.grads())) <= {torch.strided}
            and self.has_entries(state)
        )

    def has_entries(self, state: State) -> bool:
        """Whether the entries are still the ones that were checked."""
        return _entries(state) == self._entries


def _entries(state: State) -> list[object]:
    return [*map(id, state), *map(getattr, state.values(), repeat("slot"), repeat(None))]


def _outline(groups: Groups, options: Sequence[GroupOptions], grad_of: GradOf) -> list[object]:
    """Which parameters there are, how they are stored, and which have what kind of gradient."""
    return [
        (each.storage, list(map(id, group["params"])), list(map(type, map(grad_of, group["params"]))))
        for group, each in zip(groups, options, strict=True)
    ]


def _gradient_fault(grad: Tensor) -> str:
    if grad.layout is not torch.strided:
        return "leanadam does not support sparse gradients: pass sparse=False, or give it to torch.optim.SparseAdam"
    if grad.dtype not in PARAMETER_DTYPES:
        return f"leanadam does not support {grad.dtype} gradients: use torch.optim, or torch.view_as_real if complex"
    return f"its gradient has shape {tuple(grad.shape)}: set .grad to None after resizing a parameter"
