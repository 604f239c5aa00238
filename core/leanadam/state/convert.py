"""Moves state from one format, weight mode or blocking to another, a tile at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.formats.coding import Coding
from leanadam.formats.factor_sums import factor_sums
from leanadam.formats.factors import FACTORS
from leanadam.formats.stored import Stored
from leanadam.state.source import Source
from leanadam.tensors.layout import TILE, Tile
from leanadam.tensors.ranges import read_range
from leanadam.tensors.shards import complete_sums, local
from leanadam.tensors.shifts import fast_shifts
from leanadam.tensors.specs import TensorSpec, block_numbers
from leanadam.tensors.subclasses import plain


def convert(source: Source, target: Stored, param: Tensor) -> None:
    """Fills `target`, which may share tensors with `source`. What needs no re-encoding is copied bit for bit.

    To factor the moments of a sharded parameter, every rank that holds a part of it must call this.
    """
    with fast_shifts(target.device):
        if source.names:
            _convert_moments(source, target, param)
        _convert_extra_bits(source, target, local(param))


def decode_into(outputs: Mapping[str, Tensor], source: Source) -> None:
    """Fills contiguous tensors with the moments of their names. One that `source` lacks is left as it is."""
    size = next(iter(outputs.values())).numel()
    for start in range(0, size, 2 * TILE):
        for name, moment in zip(source.names, source.moments(start, min(start + 2 * TILE, size)), strict=True):
            if name in outputs:
                outputs[name].view(-1)[start : start + len(moment)] = moment


def obstacle(source: Source, target: Stored) -> str | None:
    """Why the target's format can't hold moments that someone has made up, if it can't."""
    coding = target.coding
    for tile in target.tiles() if source.is_made_up and not coding.format.is_dense else ():
        moments = dict(zip(coding.names, _moments_for(coding, source, tile, torch.device("cpu")), strict=True))
        for buffer in coding.buffers:
            if found := coding.format.obstacle([moments[name] for name in buffer.names], buffer):
                return found
    return None


def spread(source: Stored) -> Stored:
    """The same state with a block to each element, which can be sharded in any way. Codes are shared, not copied."""
    coding = dataclasses.replace(source.coding, block_size=1)
    layout = dataclasses.replace(source.layout, block_size=1)
    tensors = dict(source.tensors)
    for before, spec in zip(source.coding.specs, coding.specs, strict=True):
        if before.per_block or before != spec:
            tensors[spec.name] = spec.zeros(layout, next(iter(before.tensors(tensors[spec.name])), source).device)
            for tile in source.tiles():
                part = source.cut(tile)
                values = before.for_each_element(part.tensors[spec.name], part.layout)
                tensors[spec.name].view(-1)[tile.start * spec.width : tile.stop * spec.width] = values.view(-1)
    return source._replace(coding=coding, layout=layout, tensors=tensors)


def _convert_moments(source: Source, target: Stored, param: Tensor) -> None:
    old, coding, was_spread = source.stored, target.coding, None
    if old and (old.coding.format, old.coding.buffers) == (coding.format, coding.buffers):
        if old.layout == target.layout:
            _copy(old.tensors, target, coding.moment_specs)
            return
        if old.coding.block_size == 1 and not coding.resized:
            was_spread = old
    factors = _factors(source, target, param) if coding.is_factored else {}
    own = [spec for spec in coding.moment_specs if not spec.is_shared]
    for tile in target.tiles(TILE // 2):  # decoding and encoding have their temporaries at once
        part = target.cut(tile)
        if not (was_spread and _regroup(was_spread, tile, part)):
            device = part.rests_on()
            scratch = part.map(lambda tensor, device=device: torch.empty_like(tensor, device=device))  # type: ignore[misc]
            scratch = scratch._replace(tensors={**scratch.tensors, **factors})
            moments = coding.format.limit_converted(_moments_for(coding, source, tile, device), scratch)
            coding.format.encode(moments, scratch, scratch.noise(source.step))
            _copy(scratch.tensors, part, own)
    _copy(factors, target, (spec for spec in coding.moment_specs if spec.is_shared))  # the source may be read from them


def _factors(source: Source, target: Stored, param: Tensor) -> dict[str, Tensor]:
    device, layout = target.rests_on(), target.layout
    if source.stored and source.stored.coding.is_factored:
        return {spec.name: source.stored.tensors[spec.name].to(device) for spec in FACTORS}

    def squares(start: int, stop: int) -> Tensor:
        return source.moments(start, stop)[source.names.index("exp_avg_sq")].float().to(device)

    factors = {spec.name: spec.zeros(layout, device) for spec in FACTORS}
    factor_sums(squares, layout, [each.view(-1) for each in factors.values()], TILE)
    complete_sums((factors[spec.name].view(-1), param, spec.summed_dims(layout)) for spec in FACTORS)
    return factors


def _moments_for(coding: Coding, source: Source, tile: Tile, device: torch.device) -> Sequence[Tensor]:
    found = dict(zip(source.names, source.moments(tile.start, tile.stop), strict=True))
    names = [name if name in found else buffer.starts_as for buffer in coding.buffers for name in buffer.names]
    return [found[str(name)].to(coding.moment_dtype).to(device) for name in names]


def _convert_extra_bits(source: Source, target: Stored, weights: Tensor) -> None:
    """Carries over what one weight mode keeps beside the weights into another's. The weights are only read."""
    old, new = source.weights, target.coding.weights
    if old is new:
        _copy(source.extra_bits, target, new.specs)
    elif old.specs and new.specs and old.serving(weights.dtype) is old:
        weights = plain(weights.detach())
        for tile in target.tiles():
            part, visible = target.cut(tile), read_range(weights, tile.start, tile.stop)
            saved = {spec.name: spec.cut(source.extra_bits[spec.name], tile).to(visible.device) for spec in old.specs}
            kept = {spec.name: torch.empty_like(part.tensors[spec.name], device=visible.device) for spec in new.specs}
            new.keep_rest(old.load(visible, saved), visible, kept, part.noise(source.step, visible.device))
            _copy(kept, part, new.specs)
    else:
        for spec in new.specs:
            target.tensors[spec.name].zero_()


def _copy(tensors: Mapping[str, Any], target: Stored, specs: Iterable[TensorSpec]) -> None:
    for spec in specs:
        spec.assign(target.tensors[spec.name], tensors[spec.name])


def _regroup(source: Stored, tile: Tile, part: Stored) -> bool:
    """Undoes `spread` for one tile, if its blocks lie where they lay before."""
    for spec in (spec for spec in part.coding.moment_specs if not spec.is_shared):
        target = part.tensors[spec.name].view(-1, spec.width)
        value = read_range(source.tensors[spec.name], tile.start * spec.width, tile.stop * spec.width)
        value = value.view(-1, spec.width).to(target.device)
        if spec.per_block:
            blocks = block_numbers(part.layout, target.device)
            target[blocks] = value
            if not torch.equal(target[blocks], value):
                return False
        else:
            target.view(-1).copy_(spec.packed(value, part.layout))
    return True
