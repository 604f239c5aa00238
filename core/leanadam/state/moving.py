"""Takes all state to where the placement now wants it, bit for bit. Tensors that are there already stay."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from leanadam.formats.stored import Stored
from leanadam.options.groups import GroupOptions, Member
from leanadam.placement import Placement
from leanadam.state.homes import in_place
from leanadam.state.owner import Owner, is_intact
from leanadam.state.shown import COUNT
from leanadam.state.source import Source
from leanadam.state.table import Arrival, State, StateTable


def move_state(among: Iterable[Member], options: Mapping[int, GroupOptions], state: State, table: StateTable) -> None:
    among = [member for member in among if table.has_extra_bits(member.param) or state.get(member.param)]
    if edits := _edits(among, options, state, table):
        table.admit(edits, state)

    among, placement = [member for member in among if is_intact(state.get(member.param))], table.placement
    entries = [state[member.param] for member in among]
    for entry in entries:
        entry.recall_count()
    targets = placement.share_out([entry.stored for entry in entries])
    targets = [_with_what_stays(target, entry, placement) for target, entry in zip(targets, entries, strict=True)]
    placement.reserve(targets)
    for member, entry, target in zip(among, entries, targets, strict=True):
        leaving = [spec for spec in target.coding.specs if spec.name not in target.tensors]
        if leaving or target.is_resident != entry.stored.is_resident:
            moved = target._replace(tensors=placement.allocate(target))
            for spec in leaving:
                spec.assign(moved.tensors[spec.name], entry.stored.tensors[spec.name])
            table.fill(entry, moved, Source(entry.counter[COUNT], others=entry.others()), member)


def _edits(
    among: Sequence[Member], options: Mapping[int, GroupOptions], state: State, table: StateTable
) -> list[Arrival]:
    """Edited entries are encoded first, as the next step would. One that was reset gets no new state."""
    arrivals = []
    for member in among:
        if not is_intact(entry := state.get(member.param)):
            source = table.read(member, entry)
            if source.names or source.extra_bits:
                was = getattr(entry, "purpose", None)
                arrivals.append(table.arrival(member, options[member.group_number], source, was))
    return arrivals


def _with_what_stays(target: Stored, entry: Owner, placement: Placement) -> Stored:
    """If a state dict is held, all of an entry moves or none does: the dict must not have some tensors of each step."""
    staying = in_place(target, target, placement)
    return target._replace(tensors={} if len(staying) < len(target.coding.specs) and entry.is_exported() else staying)
