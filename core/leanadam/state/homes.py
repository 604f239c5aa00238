"""Which tensors that exist already can go on holding a parameter's state, so that none need be allocated."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from leanadam.formats.stored import Stored
from leanadam.placement import Placement
from leanadam.state.owner import Owner
from leanadam.state.source import Source

Home = Mapping[str, Any]
"""Tensors for all of a parameter's state, by name."""


def home_for(source: Source, target: Stored, entry: object, placement: Placement, copy: bool) -> Home | None:
    """The source's own tensors, or else those of the live entry, or `None` if it takes new ones.

    With `copy`, the source's are taken over only if they are the live entry's.
    """
    owner = entry if isinstance(entry, Owner) else Owner()
    live = owner.stored if owner.stored and _can_hold(owner.stored, target, placement) else None
    of_live, of_source = (addresses(each) if each and copy else {} for each in (live, source.stored))
    if source.stored and _can_hold(source.stored, target, placement) and of_source == of_live:
        return source.stored.tensors
    # Pooled state is taken in one piece, so it could not make way for new state a parameter at a time. It is
    # overwritten instead, unless that would change a state dict that is held, other than the one being loaded.
    if live and source.names and is_pooled(live, placement):
        is_being_loaded = bool(of_live.items() & of_source.items())
        return dict(live.tensors) if is_being_loaded or not owner.is_exported() else None
    return None


def in_place(stored: Stored, target: Stored, placement: Placement) -> dict[str, Any]:
    """Those of `stored`'s tensors that have the dtype that `target` needs, and rest where it needs them."""
    return {
        spec.name: stored.tensors[spec.name]
        for spec in target.coding.specs
        if spec.name in stored.tensors
        and all(
            tensor.dtype == spec.dtype and placement.holds(tensor, spec, target)
            for tensor in spec.tensors(stored.tensors[spec.name])
        )
    }


def is_pooled(stored: Stored, placement: Placement) -> bool:
    """Whether some of it is cut from a file, or from host memory that was pinned for many tensors at once."""
    tiers = {placement.tier(spec, stored) for spec in stored.coding.specs}
    return "disk" in tiers or ("host" in tiers and stored.device.type != "cpu")


def addresses(stored: Stored) -> dict[object, str]:
    """The name of each of its tensors, by where that tensor starts."""
    return {
        (tensor.device, tensor.data_ptr()): spec.name
        for spec in stored.coding.specs
        for tensor in spec.tensors(stored.tensors[spec.name])
    }


def _can_hold(stored: Stored, target: Stored, placement: Placement) -> bool:
    return stored.is_like(target) and len(in_place(stored, target, placement)) == len(target.coding.specs)
