"""Makes each entry of `optimizer.state` ready for a step, in two stages: all the checks, and then all the changes."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.formats import FORMATS
from leanadam.formats.buffers import moment_names
from leanadam.formats.coding import PARAMETER_DTYPES, Storage, choose_coding
from leanadam.formats.stored import Stored
from leanadam.options.groups import GroupOptions, Groups, Member, members, refuse_format, rule_of
from leanadam.options.overrides import names_in, resolve
from leanadam.options.table import OPTIONS
from leanadam.placement import Placement
from leanadam.rules import Rule
from leanadam.state.callers import ZeroWrapper
from leanadam.state.convert import convert, obstacle
from leanadam.state.entry import ParamState, Purpose
from leanadam.state.homes import Home, home_for, is_pooled
from leanadam.state.live import read_live
from leanadam.state.shown import COUNT, WAY_OUT
from leanadam.state.source import Source
from leanadam.state.streams import new_streams
from leanadam.state.values import UnreadableError
from leanadam.state.vocabulary import vocabulary_matrices
from leanadam.tensors.flat import is_flattened
from leanadam.tensors.partitions import Partitions
from leanadam.tensors.shards import Shard, shard_of
from leanadam.weights import WIDE

State = MutableMapping[Any, Any]
"""`optimizer.state`."""

ReadSaved = Callable[[Mapping[Any, Any], Tensor, Shard, Rule, int], Source | None]
"""Reads an entry that is laid out as a checkpoint's, for a parameter, under a rule and a seed. Else it gives `None`."""


class Arrival(NamedTuple):
    """State that has passed every check, and what it will become. Nothing has changed yet."""

    member: Member
    options: GroupOptions
    source: Source
    target: Stored


class StateTable:
    def __init__(self, placement: Placement, read_saved: ReadSaved, zero: ZeroWrapper | None) -> None:
        self.placement, self._read_saved, self._zero = placement, read_saved, zero
        self._identity = object()
        self._last: dict[Tensor, Stored] = {}
        """Each parameter's state without its moments: the weights' extra bits outlast an entry that is cleared."""
        self.partitions = Partitions()
        self.overrides: Mapping[int, str] = {}
        """Formats by position, which outlasts a wrapper's swapping of the parameters."""
        self.embeddings: frozenset[int] = frozenset()
        """The positions of the token embeddings and the head."""
        self.choose_state: Callable[[Tensor, dict[str, Any]], str | None] = lambda param, group: None
        self.adopted_weights: dict[int, str] = {}
        """By group number: a mode that the group has from a checkpoint, and not because the user asked for it."""

    def override(self, overrides: Mapping[Any, str], groups: Groups, first: int = 0) -> None:
        """Takes in `state_overrides`, for the parameters from position `first` on."""
        chosen = resolve(overrides, names_in(groups))
        positions = {id(member.param): member.position for member in members(groups)}
        if not self._zero and not all(id(param) in positions for param in chosen):
            raise ValueError("Invalid state_overrides: each key must be one of this optimizer's parameters.")
        new = {at: state for param, state in chosen.items() if (at := positions.get(id(param), -1)) >= first}
        self.overrides = {**self.overrides, **new}

    def find_embeddings(self, groups: Groups) -> None:
        if any(group.get("rule") == "adam_factored" for group in groups):
            self.embeddings = vocabulary_matrices({member.position: member.param.shape for member in members(groups)})

    def read(self, member: Member, entry: Any, changes: Mapping[str, Any] | None = None) -> Source:
        """The parameter's state as it lies, which is left there. `changes` are taken as made to its entry."""
        self.placement.claim()
        with _explained(member):
            if not isinstance(entry := {} if entry is None else entry, Mapping):
                raise UnreadableError(f"it is a {type(entry).__name__}, not a dict")
            seed, last, count = OPTIONS["seed"].checked(member.group["seed"]), self._last.get(member.param), None
            rule, shard = rule_of(member.group), shard_of(member.param)
            if isinstance(entry, ParamState) and entry.stored:
                entry.settle()
                last, count = entry.stored, entry.counter[COUNT]
                if entry.rule.buffers != rule.buffers:
                    raise UnreadableError(
                        f"it is the '{entry.rule.name}' rule's, and its group's rule is '{rule.name}'"
                    )
                if entry.is_intact() and entry.shard == shard and not changes:
                    return Source.of(last.recounted(count, seed, count), count, entry.others())
            entry = {**entry, **(changes or {})}
            saved = self._read_saved(entry, member.param, shard, rule, seed)
            return saved or read_live(entry, member.param, shard, rule, seed, last, count)

    def has_extra_bits(self, param: Tensor) -> bool:
        return param in self._last and bool(self._last[param].tensors)

    def check(self, member: Member, options: GroupOptions, entry: Any) -> Stored | Arrival:
        """The entry's state if it is ready for a step, and else what it takes to get there."""
        purpose = entry.purpose if isinstance(entry, ParamState) else None
        if purpose == self._purpose(member, options) and entry.is_intact():
            return entry.stored  # type: ignore[no-any-return]
        return self.arrival(member, options, self.read(member, entry), purpose)

    def arrival(self, member: Member, options: GroupOptions, source: Source, was: Purpose | None = None) -> Arrival:
        param, storage = member.param, self._storage(member, options)
        with member.named_in_errors():
            if param.dtype not in PARAMETER_DTYPES:
                raise RuntimeError(f"{param.dtype} parameters are not supported: use torch.optim for this one")
            if param.layout != torch.strided or param.is_meta:
                raise RuntimeError("a sparse or meta parameter can't be updated: give it dense storage first")
            # "auto" goes on with the mode that the state was written in, unless the group has just been set to "auto".
            goes_on = source.weights is not WIDE and (was is None or was.storage.weights is None)
            automatic = source.weights if goes_on else self.placement.automatic_weights
            refuse_format(storage, options)
            shard = shard_of(param)
            coding = choose_coding(storage, shard.shape, param.dtype, automatic, is_flattened(param))
            self.placement.refuse(coding)
            target = Stored.empty(coding, shard, param.device, param.dtype, options.seed)
            if found := obstacle(source, target):
                raise ValueError(
                    f"state='{coding.format.name}' can't hold {found}: zero both moments at the same places, through "
                    "the entry or the optimizer's set_moments(), or use state='fp32'"
                )
        return Arrival(member, options, source, target)

    def admit(self, arrivals: list[Arrival], state: State, copy: bool = False) -> None:
        """Gives each parameter its entry, and empties `arrivals` as it goes, so that converted state is freed.

        With `copy`, no tensor is taken over unless it is already the entry's own.
        """
        queue = deque(self._make_room(arrivals, state, copy))
        arrivals.clear()
        while queue:
            self._install(*queue.popleft(), state, copy)

    def assign(
        self, member: Member, options: GroupOptions, moments: Mapping[str, Tensor], step: int | None, state: State
    ) -> None:
        """Encodes copies of these moments at once. If they are refused, nothing has changed."""
        self.wrap([member], state)
        entry = state.get(member.param) or {}
        source = self.read(member, entry, {**moments, "step": entry.get("step", 0) if step is None else step})
        self.admit([self.arrival(member, options, source._replace(stored=None))], state)

    def streams(self, sources: Sequence[tuple[Member, Source]]) -> list[int]:
        """State that goes on from another library's replays nothing, so its position is stream enough."""
        positions = {
            each.param: self._zero.position(each.param) if self._zero else each.position for each, _ in sources
        }
        if self.partitions.are_among(positions):
            positions = {param: self.partitions.number(param) for param in positions}
        if fresh := {
            each.param: own.extra_bits.values() for each, own in sources if own.stream is None and not own.step
        }:
            new = new_streams(list(fresh), list(fresh.values()), [positions[param] for param in fresh])
            positions.update(zip(fresh, new, strict=True))
        return [positions[member.param] if source.stream is None else source.stream for member, source in sources]

    def wrap(self, among: Iterable[Member], state: State) -> None:
        """Gives entries that are laid out as a checkpoint's the keys of live ones, wherever their tensors are."""
        for member in (member for member in among if "version" in dict(state.get(member.param) or {})):
            with contextlib.suppress(ValueError, RuntimeError):  # the next step will say what is wrong
                if (source := self.read(member, state[member.param])).stored:
                    state[member.param] = self.fill(ParamState(), source.stored, source, member)

    def fill(self, entry: ParamState, stored: Stored, source: Source, member: Member) -> ParamState:
        """Makes `stored`, which rests where it should, the entry's state."""
        specs = () if stored.device.type == "cpu" else stored.coding.specs
        offloaded = [spec.name for spec in specs if self.placement.tier(spec, stored) != "device"]
        entry.claim = self.placement.claim
        shard, rule = shard_of(member.param), rule_of(member.group)
        entry.fill(stored, source, shard, rule, offloaded, is_pooled(stored, self.placement))
        self._last[member.param] = stored.without_moments()
        return entry

    def keep_only(self, params: Collection[Tensor]) -> None:
        self._last = {param: last for param, last in self._last.items() if param in params}

    def _make_room(self, arrivals: Sequence[Arrival], state: State, copy: bool) -> list[tuple[Arrival, Home | None]]:
        """Gives each its stream, its place and any tensors that it can use, and reserves memory for the others."""
        placement = self.placement
        placement.claim()
        streams = self.streams([(each.member, each.source) for each in arrivals])
        if copy:
            placement.start_afresh()
        arriving = {each.member.param for each in arrivals}
        staying = () if copy else (last for param, last in self._last.items() if param not in arriving)
        targets = placement.share_out([each.target for each in arrivals], staying)
        placed = [
            (
                each._replace(target=target._replace(stream=stream)),
                home_for(each.source, target, state.get(each.member.param), placement, copy),
            )
            for each, target, stream in zip(arrivals, targets, streams, strict=True)
        ]
        placement.reserve([each.target for each, home in placed if not home])
        return placed

    def _install(self, arrival: Arrival, home: Home | None, state: State, copy: bool) -> None:
        member, options, source, target = arrival
        entry = state.get(member.param)
        exports = entry.exports if home and isinstance(entry, ParamState) else ()  # they are of the same tensors
        if copy or not isinstance(entry, ParamState):
            entry = ParamState()
        if copy and not home and member.param in state:
            state[member.param] = entry  # the old state goes before the new one comes
        stored = target._replace(tensors=home or self.placement.allocate(target))
        if not (source.stored and home is source.stored.tensors):
            convert(source, stored, member.param)
        self.fill(entry, stored, source, member)
        entry.purpose, entry.exports = self._purpose(member, options), exports
        state[member.param] = entry

    def _purpose(self, member: Member, options: GroupOptions) -> Purpose:
        param, storage = member.param, self._storage(member, options)
        return Purpose(self._identity, storage, options.seed, param.dtype, param.device, tuple(param.shape))

    def _storage(self, member: Member, options: GroupOptions) -> Storage:
        """Its group's, unless the parameter has a format of its own."""
        if overridden := self.overrides.get(member.position):
            return options.storage.overridden(FORMATS[overridden])
        with member.named_in_errors():
            if (chosen := self.choose_state(member.param, member.group)) is None:
                return options.storage.for_embeddings() if member.position in self.embeddings else options.storage
            return options.storage.overridden(FORMATS[OPTIONS["state"].checked(chosen)])._replace(at_any_size=True)


@contextlib.contextmanager
def _explained(member: Member) -> Iterator[None]:
    with member.named_in_errors():
        try:
            yield
        except UnreadableError as error:
            names = ", ".join(moment_names(rule_of(member.group).buffers[:1]))
            raise ValueError(
                f"its entry in optimizer.state can't be used: {error.fault}. It needs step, {names}, or nothing, to "
                f"start afresh. Its group has state='{member.group['state']}'. {WAY_OUT}"
            ) from None
