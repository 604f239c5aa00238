"""Ties each parameter to its entry in `optimizer.state`.

The entry is the truth, and anyone may write to it: wrappers put raw checkpoint entries there, trainers move its
tensors, users clear it. A slot only records that an entry has been checked, and what follows from that.
"""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.backends import Backend, Backends
from leanadam.checkpoint.convert import convert
from leanadam.checkpoint.entries import marks, read_entry
from leanadam.checkpoint.sources import Source
from leanadam.formats import FORMATS
from leanadam.layout import Layout, TensorSpec
from leanadam.options import GroupOptions, read_group
from leanadam.placement import Need, Placement
from leanadam.plans import PARAMETER_DTYPES, Plan, Storage, make_plan
from leanadam.sharding import Shard, local, shard_of
from leanadam.stored import Offloaded, Stored, tensors_in, unwrapped
from leanadam.subclasses import is_subclass
from leanadam.weights import WIDE
from leanadam.zero import ZeroWrapper

State = MutableMapping[Tensor, dict[str, Any]]


class Member(NamedTuple):
    """A parameter in its group."""

    param: Tensor
    group_number: int
    options: GroupOptions
    position: int
    """Among all the optimizer's parameters."""
    name: str | None

    @property
    def label(self) -> str:
        return self.name or f"parameter {self.position}"

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RuntimeError) as error:
            if type(error) not in (ValueError, RuntimeError):
                raise
            message = str(error).rstrip(".")
            raise type(error)(f"{self.label}, of shape {tuple(self.param.shape)}: {message}.") from error


def members(groups: Sequence[Mapping[str, Any]]) -> Iterator[Member]:
    """Every parameter once, even one that a group lists twice."""
    position = 0
    for group_number, group in enumerate(groups):
        options, names, seen = read_group(group), group.get("param_names"), set()
        for index, param in enumerate(group["params"]):
            if id(param) not in seen:
                seen.add(id(param))
                yield Member(param, group_number, options, position + index, names[index] if names else None)
        position += len(group["params"])


@dataclass(slots=True, eq=False)
class Slot:
    # What it was made from.
    storage: Storage
    dtype: torch.dtype
    device: torch.device
    shard: Shard
    # What follows.
    plan: Plan
    layout: Layout
    backend: Backend
    offloaded: tuple[str, ...]
    subclass: bool
    stream: int
    origin: tuple[int, int]
    # The memory of the entry's `step`. Counting through the tensor would cost more than a small parameter's update.
    counter: array[int] = field(default_factory=lambda: array("q", [0]))
    # The `step` tensors of the state dicts that share this state, which tell whether any of those is still held.
    exports: list[weakref.ref[Tensor]] = field(default_factory=list)

    @property
    def need(self) -> Need:
        return Need(self.plan, self.layout, self.device, self.dtype)

    def fits(self, member: Member) -> bool:
        param = member.param
        return (
            self.storage == member.options.storage
            and self.dtype is param.dtype
            and self.device == param.device
            and self.shard.shape == param.shape
        )

    def step_tensor(self) -> Tensor:
        return torch.frombuffer(self.counter, dtype=torch.int64).view(())

    def export_step(self) -> Tensor:
        step = self.step_tensor()
        self.exports = [*(export for export in self.exports if export() is not None), weakref.ref(step)]
        return step

    def stored(self, entry: Mapping[str, Any], seed: int) -> Stored:
        if self.offloaded:
            entry = {spec.name: unwrapped(entry[spec.name]) for spec in self.plan.specs}
        return Stored(self.plan, self.layout, entry, seed, self.stream, self.counter[0], *self.origin)


def _unchecking(write: Callable[..., Any]) -> Any:
    def method(self: Entry, *arguments: Any, **keywords: Any) -> Any:
        self.slot = None
        return write(self, *arguments, **keywords)

    return method


class Entry(dict[str, Any]):
    """A parameter's entry in `optimizer.state`. It has a slot from when it is checked until someone writes to it."""

    slot: Slot | None = None

    __setitem__ = _unchecking(dict.__setitem__)
    __delitem__ = _unchecking(dict.__delitem__)
    __ior__ = _unchecking(dict.__ior__)
    clear = _unchecking(dict.clear)
    pop = _unchecking(dict.pop)
    popitem = _unchecking(dict.popitem)
    update = _unchecking(dict.update)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Intake(NamedTuple):
    """A slot that has passed every check, with the state that it will start from. Nothing has changed yet."""

    slot: Slot
    source: Source | None


class Slots:
    def __init__(self, backends: Backends, placement: Placement, zero: ZeroWrapper | None) -> None:
        self._backends, self._placement, self._zero = backends, placement, zero
        self.overrides: Mapping[int, str] = {}
        """Formats by position, which outlasts a wrapper's swapping of the parameters."""
        self.grad_dtype: torch.dtype | None = None
        """That of all gradients, if the step does not read `.grad`."""
        self.adopted_weights: dict[int, str] = {}
        """By group number: a mode that the group has from a checkpoint, and not because the user asked for it."""

    def find(self, member: Member, entry: Any) -> Slot | Intake:
        """The parameter's slot if its live entry is ready for a step, else what it takes to get there."""
        slot = entry.slot if isinstance(entry, Entry) else None
        if slot is None:
            return self.inspect(member, entry)
        if slot.fits(member):
            return slot
        if slot.shard.shape != member.param.shape:
            return self.inspect(member, entry)  # which refuses it by shape
        with member.named_in_errors():
            return self._intake(member, shard_of(member.param), slot.stored(entry, member.options.seed), slot.storage)

    def inspect(self, member: Member, entry: Any) -> Intake:
        """Checks an entry of unknown origin. `None` and `{}` stand for no state yet."""
        with member.named_in_errors():
            shard = shard_of(member.param)
            if entry is None or (isinstance(entry, Mapping) and not entry):
                return self._intake(member, shard, None)
            source = read_entry(entry, member.param, shard, member.options.seed, self._new_stream(member))
            return self._intake(member, shard, source)

    def admit(self, arrivals: list[tuple[Member, Intake]], state: State, copy: bool = False) -> None:
        """Gives each parameter its entry, and empties `arrivals` as it goes, so that converted state is freed.

        With `copy`, no tensor is taken over unless it is already the entry's own.
        """
        homes = [self._home_for(intake, state.get(member.param), copy) for member, intake in arrivals]
        self._placement.reserve(
            [intake.slot.need for (_, intake), home in zip(arrivals, homes, strict=True) if home is None]
        )
        arrivals.reverse()
        homes.reverse()
        while arrivals:
            (member, (slot, source)), tensors = arrivals.pop(), homes.pop()
            if tensors is None:
                if copy and member.param in state:
                    state[member.param] = {}  # the old state goes before the new one comes
                tensors = self._placement.allocate(slot.need)
            slot.counter[0] = source.step if source else 0
            stored = Stored(
                slot.plan, slot.layout, tensors, member.options.seed, slot.stream, slot.counter[0], *slot.origin
            )
            if source is not None and tensors is not source.tensors:
                convert(source, stored, local(member.param))
            entry = state[member.param] = Entry(step=slot.step_tensor(), **marks(stored))
            for name in (spec.name for spec in slot.plan.specs):
                entry[name] = Offloaded(tensors[name]) if name in slot.offloaded else tensors[name]
            entry.slot = slot

    def _home_for(self, intake: Intake, entry: Any, copy: bool) -> Mapping[str, Any] | None:
        """Tensors that exist already and can hold the state."""
        slot, source = intake
        old = entry.slot if isinstance(entry, Entry) else None
        live = old.stored(entry, 0) if old else None
        if source is None:
            return None
        own = _addresses(live) if live else set()
        shared = _addresses(source) if isinstance(source, Stored) else set()
        if isinstance(source, Stored) and self._can_keep(source, slot) and (not copy or shared == own):
            slot.exports = old.exports if old else []
            return source.tensors
        # Offloaded state is taken in one piece, so it could not make way for new state a parameter at a time. It is
        # overwritten instead, unless that would change a state dict that is held, other than the one being loaded.
        in_one_piece = slot.offloaded or self._placement.tier(slot.plan.specs[0], slot.device) == "disk"
        if copy and in_one_piece and old and live and self._can_keep(live, slot):
            is_held = any(export() is not None for export in old.exports)
            if not is_held or own & shared:
                return {spec.name: live.tensors[spec.name] for spec in slot.plan.specs}
        return None

    def existing(self, among: Iterable[Member], state: State) -> list[tuple[Member, Slot, Stored]]:
        """Those that have state, with it brought in line with their groups."""
        found = [(member, self.find(member, entry)) for member in among if (entry := state.get(member.param))]
        slots = [(member, each.slot if isinstance(each, Intake) else each) for member, each in found]
        arrivals = [(member, each) for member, each in found if isinstance(each, Intake)]
        del found
        if arrivals:
            self.admit(arrivals, state)
        return [(member, slot, slot.stored(state[member.param], member.options.seed)) for member, slot in slots]

    def _intake(self, member: Member, shard: Shard, source: Source | None, before: Storage | None = None) -> Intake:
        param, storage = member.param, member.options.storage
        if param.dtype not in PARAMETER_DTYPES:
            raise RuntimeError(f"{param.dtype} parameters are not supported: use torch.optim for this one")
        if param.layout != torch.strided or param.is_meta:
            raise RuntimeError("a sparse or meta parameter can't be updated: give it dense storage first")
        # "auto" goes on with the mode that the state was written in, unless the group has just been set to "auto".
        automatic = self._placement.automatic_weights
        if source is not None and source.weights is not WIDE and (before is None or before.weights is None):
            automatic = source.weights
        state_format = FORMATS[self.overrides.get(member.position, storage.format.name)]
        state_format.refuse(member.options.hyperparameters.betas[0])
        plan = make_plan(storage._replace(format=state_format), shard.shape, param.dtype, automatic)
        self._placement.refuse(plan)
        subclass, layout = is_subclass(local(param)), plan.layout(shard.shape, shard.local_shape)
        grad_dtype = self.grad_dtype or (param.dtype if param.grad is None else param.grad.dtype)
        slot = Slot(
            storage=storage,
            dtype=param.dtype,
            device=param.device,
            shard=shard,
            plan=plan,
            layout=layout,
            backend=self._backends.choose(
                self._placement.updates_on(param.device), plan, param.dtype, grad_dtype, subclass
            ),
            offloaded=tuple(spec.name for spec in plan.specs if self._is_offloaded(spec, param.device)),
            subclass=subclass,
            stream=source.stream if source else self._new_stream(member),
            origin=shard.origin(layout),
        )
        return Intake(slot, source)

    def _new_stream(self, member: Member) -> int:
        return self._zero.position(member.param) if self._zero else member.position

    def _is_offloaded(self, spec: TensorSpec, device: torch.device) -> bool:
        return device.type != "cpu" and self._placement.tier(spec, device) != "device"

    def _can_keep(self, source: Stored, slot: Slot) -> bool:
        return (source.plan, source.layout) == (slot.plan, slot.layout) and all(
            tensor.dtype == spec.dtype and self._placement.holds(tensor, spec, slot.device)
            for spec in slot.plan.specs
            for tensor in tensors_in(source.tensors[spec.name])
        )


def _addresses(stored: Stored) -> set[object]:
    return {
        (spec.name, tensor.device, tensor.data_ptr())
        for spec in stored.plan.specs
        for tensor in tensors_in(stored.tensors[spec.name])
    }
