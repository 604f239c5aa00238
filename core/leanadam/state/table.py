"""Makes each entry of `optimizer.state` ready for a step, in two stages: all the checks, and then all the changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanadam.formats import FORMATS
from leanadam.formats.buffers import moment_names
from leanadam.formats.coding import PARAMETER_DTYPES, Storage, choose_coding
from leanadam.formats.stored import Stored
from leanadam.options.groups import GroupOptions, Member, refuse_format, rule_of
from leanadam.options.table import OPTIONS
from leanadam.placement import Placement
from leanadam.rules import Rule
from leanadam.state.callers import ZeroWrapper, calling_deepspeed
from leanadam.state.convert import convert, obstacle
from leanadam.state.entry import ParamState, Purpose
from leanadam.state.live import read_live
from leanadam.state.shown import COUNT, WAY_OUT
from leanadam.state.source import Source
from leanadam.state.streams import new_streams
from leanadam.state.values import UnreadableError
from leanadam.tensors.flat import is_flattened
from leanadam.tensors.shards import Shard, local, shard_of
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
        self._placement, self._read_saved, self._zero = placement, read_saved, zero
        self._identity = object()
        self._last: dict[Tensor, Stored] = {}
        """Each parameter's state without its moments: the weights' extra bits outlast an entry that is cleared."""
        self._partitions: dict[int, int] = {}
        self.overrides: Mapping[int, str] = {}
        """Formats by position, which outlasts a wrapper's swapping of the parameters."""
        self.choose_state: Callable[[Tensor, dict[str, Any]], str | None] = lambda param, group: None
        self.adopted_weights: dict[int, str] = {}
        """By group number: a mode that the group has from a checkpoint, and not because the user asked for it."""

    def read(self, member: Member, entry: Any, changes: Mapping[str, Any] | None = None) -> Source:
        """The parameter's state as it lies, which is left there. `changes` are taken as made to its entry."""
        self._placement.claim()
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
            automatic = source.weights if goes_on else self._placement.automatic_weights
            refuse_format(storage.format, options)
            shard = shard_of(param)
            coding = choose_coding(storage, shard.shape, param.dtype, automatic, is_flattened(param))
            self._placement.refuse(coding)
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
        self._placement.claim()
        streams = self.streams([(each.member, each.source) for each in arrivals])
        if copy:
            self._placement.start_afresh()
        arriving = {each.member.param for each in arrivals}
        others = () if copy else (last for param, last in self._last.items() if param not in arriving)
        targets = self._placement.share_out([each.target for each in arrivals], others)
        arrivals[:] = [each._replace(target=target) for each, target in zip(arrivals, targets, strict=True)]
        arrivals.reverse()
        streams.reverse()
        homes = [self._home_for(each, state.get(each.member.param), copy) for each in arrivals]
        self._placement.reserve([each.target for each, home in zip(arrivals, homes, strict=True) if not home][::-1])
        while arrivals:
            (member, options, source, target), home = arrivals.pop(), homes.pop()
            param, entry = member.param, state.get(member.param)
            exports = entry.exports if home and isinstance(entry, ParamState) and entry.stored else []
            if copy or not isinstance(entry, ParamState):
                entry = ParamState()
            if copy and not home and param in state:
                state[param] = entry  # the old state goes before the new one comes
            stored = target._replace(tensors=home or self._placement.allocate(target), stream=streams.pop())
            if not (source.stored and home is source.stored.tensors):
                convert(source, stored, local(param))
            self._fill(entry, stored, source, member)
            entry.purpose, entry.exports, state[param] = self._purpose(member, options), exports, entry

    def move(self, among: Iterable[Member], options: Mapping[int, GroupOptions], state: State) -> None:
        """Takes all state to where the placement now wants it. Tensors that are there already stay."""
        among = [each for each in among if self.has_extra_bits(each.param) or state.get(each.param)]
        edited = [each for each in among if not _is_intact(state.get(each.param))]
        sources = [(each, self.read(each, state.get(each.param))) for each in edited]
        arrivals = [
            self.arrival(each, options[each.group_number], source, getattr(state.get(each.param), "purpose", None))
            for each, source in sources
            if source.names or source.extra_bits
        ]
        del sources
        if arrivals:
            self.admit(arrivals, state)
        among = [each for each in among if _is_intact(state.get(each.param))]
        for each in among:
            state[each.param].recall_count()
        targets = self._placement.share_out([state[each.param].stored for each in among])
        targets = [self._staying(target, state[each.param]) for each, target in zip(among, targets, strict=True)]
        self._placement.reserve(targets)
        for member, target in zip(among, targets, strict=True):
            entry = state[member.param]
            if len(target.tensors) == len(target.coding.specs) and target.is_resident == entry.stored.is_resident:
                continue
            moved = target._replace(tensors=self._placement.allocate(target))
            for spec in (spec for spec in target.coding.specs if spec.name not in target.tensors):
                spec.assign(moved.tensors[spec.name], entry.stored.tensors[spec.name])
            self._fill(entry, moved, Source(entry.counter[COUNT], others=entry.others()), member)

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
        if positions and calling_deepspeed() is not None:
            positions = {param: self._partition_number(param) for param in positions}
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
                    state[member.param] = self._fill(ParamState(), source.stored, source, member)

    def keep_only(self, params: Collection[Tensor]) -> None:
        self._last = {param: last for param, last in self._last.items() if param in params}

    def _partition_number(self, partition: Tensor) -> int:
        """Among those of all ranks. Each is stepped at position 0, and two may well hold equal weights."""
        return (torch.distributed.get_rank() << 16) + self._partitions.setdefault(id(partition), len(self._partitions))

    def _fill(self, entry: ParamState, stored: Stored, source: Source, member: Member) -> ParamState:
        specs = () if stored.device.type == "cpu" else stored.coding.specs
        offloaded = [spec.name for spec in specs if self._placement.tier(spec, stored) != "device"]
        entry.claim = self._placement.claim
        entry.fill(stored, source, shard_of(member.param), rule_of(member.group), offloaded, self._is_pooled(stored))
        self._last[member.param] = stored.without_moments()
        return entry

    def _purpose(self, member: Member, options: GroupOptions) -> Purpose:
        param, storage = member.param, self._storage(member, options)
        return Purpose(self._identity, storage, options.seed, param.dtype, param.device, tuple(param.shape))

    def _storage(self, member: Member, options: GroupOptions) -> Storage:
        """Its group's, unless the parameter has a format of its own."""
        if overridden := self.overrides.get(member.position):
            return options.storage._replace(format=FORMATS[overridden])
        with member.named_in_errors():
            if (chosen := self.choose_state(member.param, member.group)) is None:
                return options.storage
            return options.storage._replace(format=FORMATS[OPTIONS["state"].checked(chosen)], at_any_size=True)

    def _home_for(self, arrival: Arrival, entry: Any, copy: bool) -> Mapping[str, Any] | None:
        """Tensors that exist already and can hold the state."""
        source, target = arrival.source.stored, arrival.target
        live = entry.stored if isinstance(entry, ParamState) else None
        live = live if live and self._can_keep(live, target) else None
        own, shared = (_addresses(each) if each and copy else set() for each in (live, source))
        if source and self._can_keep(source, target) and shared == own:
            return source.tensors
        # Pooled state is taken in one piece, so it could not make way for new state a parameter at a time. It is
        # overwritten instead, unless that would change a state dict that is held, other than the one being loaded.
        if live and self._is_pooled(live) and arrival.source.names:
            return dict(live.tensors) if not _is_exported(entry) or own & shared else None
        return None

    def _staying(self, target: Stored, entry: ParamState) -> Stored:
        """With only the tensors that need not move. A state dict that is held must not have some of each step."""
        kept = {name: target.tensors[name] for name in self._keepable(target, target)}
        return target._replace(tensors={} if len(kept) < len(target.coding.specs) and _is_exported(entry) else kept)

    def _can_keep(self, stored: Stored, target: Stored) -> bool:
        return stored.is_like(target) and len(self._keepable(stored, target)) == len(target.coding.specs)

    def _keepable(self, stored: Stored, target: Stored) -> list[str]:
        return [
            spec.name
            for spec in target.coding.specs
            if spec.name in stored.tensors
            and all(
                tensor.dtype == spec.dtype and self._placement.holds(tensor, spec, target)
                for tensor in spec.tensors(stored.tensors[spec.name])
            )
        ]

    def _is_pooled(self, stored: Stored) -> bool:
        tiers = {self._placement.tier(spec, stored) for spec in stored.coding.specs}
        return "disk" in tiers or ("host" in tiers and stored.device.type != "cpu")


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


def _is_intact(entry: Any) -> bool:
    return isinstance(entry, ParamState) and entry.stored is not None and entry.is_intact()


def _is_exported(entry: ParamState) -> bool:
    return any(export() is not None for export in entry.exports)


def _addresses(stored: Stored) -> set[object]:
    return {
        (spec.name, tensor.device, tensor.data_ptr())
        for spec in stored.coding.specs
        for tensor in spec.tensors(stored.tensors[spec.name])
    }
