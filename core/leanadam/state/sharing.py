"""Refuses state that two parameters share, as after `state[new] = state[old]`.

torch would step it once for each, with a result that depends on `foreach`. A fused step would race on it.
"""

from __future__ import annotations

from leanadam.formats.stored import Stored
from leanadam.options.groups import Member


class SharingCheck:
    """Is shown each parameter that takes part in one step."""

    def __init__(self) -> None:
        self._owners: dict[object, Member] = {}

    def add(self, member: Member, entry: object, stored: Stored | None) -> None:
        """`stored` has the tensors that are in the entry now."""
        tensors = [each for each in stored.all_tensors() if each.numel() and each.is_contiguous()] if stored else []
        places: list[object] = [(each.device, each.data_ptr()) for each in tensors]
        for place in places if entry is None else [id(entry), *places]:
            if other := self._owners.get(place):
                with member.named_in_errors():
                    raise ValueError(
                        "two moments in its entry in optimizer.state are one tensor: clone() one of them"
                        if other is member
                        else f"it shares its entry in optimizer.state, or a tensor of that, with {other.label}: "
                        "give it a copy.deepcopy() of the entry"
                    )
            self._owners[place] = member
