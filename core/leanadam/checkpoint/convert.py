"""Moves state from one format, weight mode or blocking to another, a tile at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from leanadam.checkpoint.sources import Source
from leanadam.formats import FP64
from leanadam.formats.lossless import read_symbols
from leanadam.layout import Layout, Per, TensorSpec, Tile
from leanadam.rules import Moments
from leanadam.stored import TILE, Stored, tensors_in
from leanadam.strided import read_range
from leanadam.subclasses import plain


def convert(source: Source, target: Stored, weights: Tensor) -> None:
    """Fills `target`, which may share tensors with `source`. What needs no re-encoding is copied bit for bit."""
    _convert_moments(source, target)
    _convert_extra_bits(source, target, weights)


def spread(source: Stored) -> Stored:
    """The same state with a block to each element, which can be sharded in any way. Codes are shared, not copied."""
    plan = dataclasses.replace(source.plan, block_size=1)
    layout = Layout(source.layout.shape, 1, source.layout.by_row)
    tensors = dict(source.tensors)
    for before, spec in zip(source.plan.specs, plan.specs, strict=True):
        if before.per is Per.ELEMENT:
            continue
        tensors[spec.name] = spec.zeros(layout, next(iter(tensors_in(source.tensors[spec.name])), source).device)
        for tile in source.tiles():
            part = source.cut(tile)
            if before.per is Per.PAGE:
                values = read_symbols(part.as_tile(), spec.name)
            else:
                scales = part.tensors[spec.name].view(-1, spec.width)
                values = scales[_block_of_each_element(part.layout, scales.device)]
            tensors[spec.name].view(-1)[tile.start * spec.width : tile.stop * spec.width] = values.view(-1)
    return source._replace(plan=plan, layout=layout, tensors=tensors)


def _convert_moments(source: Source, target: Stored) -> None:
    was_spread = None
    if isinstance(source, Stored) and (source.plan.format, source.amsgrad) == (target.plan.format, target.amsgrad):
        if source.layout == target.layout:
            _copy(source, target, target.plan.moment_specs)
            return
        if source.plan.block_size == 1 and not target.plan.paged:
            was_spread = source
    for tile in target.tiles(TILE // 2):  # decoding and encoding have their temporaries at once
        part = target.cut(tile)
        if not (was_spread and _regroup(was_spread, tile, part)):
            gathered = part.in_one_place()
            _encode(source.moments(tile.start, tile.stop), gathered)
            if gathered is not part:
                _copy(gathered, part, part.plan.moment_specs)


def _convert_extra_bits(source: Source, target: Stored, weights: Tensor) -> None:
    """Carries over what one weight mode keeps beside the weights into another's. The weights are only read."""
    old, new = source.weights, target.weights
    if old is new:
        _copy(source, target, new.specs)
    elif old.specs and new.specs and old.serving(weights.dtype) is old:
        weights = plain(weights.detach())
        for tile in target.tiles():
            part, visible = target.cut(tile), read_range(weights, tile.start, tile.stop)
            saved = {spec.name: read_range(source.tensors[spec.name], *spec.span(tile)) for spec in old.specs}
            values = old.load(visible, {name: tensor.to(visible.device) for name, tensor in saved.items()})
            kept = {spec.name: torch.empty_like(part.tensors[spec.name], device=visible.device) for spec in new.specs}
            new.keep_rest(values, visible, kept, part.noise(visible.device))
            _copy(part._replace(tensors=kept), part, new.specs)
    else:
        for spec in new.specs:
            target.tensors[spec.name].zero_()


def _copy(source: Source, target: Stored, specs: Sequence[TensorSpec]) -> None:
    for spec in specs:
        saved, live = source.tensors[spec.name], target.tensors[spec.name]
        if spec.per is Per.PAGE:
            for number, page in enumerate(saved):
                live[number] = page.to(live[number].device, copy=True).contiguous()
        else:
            live.copy_(saved)


def _regroup(source: Stored, tile: Tile, part: Stored) -> bool:
    """Undoes `spread` for one tile, if its blocks lie where they lay before."""
    for spec in part.plan.moment_specs:
        target = part.tensors[spec.name].view(-1, spec.width)
        value = read_range(source.tensors[spec.name], tile.start * spec.width, tile.stop * spec.width)
        value = value.view(-1, spec.width).to(target.device)
        if spec.per is Per.BLOCK:
            blocks = _block_of_each_element(part.layout, target.device)
            target[blocks] = value
            if not torch.equal(target[blocks], value):
                return False
        else:
            target.copy_(value)
    return True


def _block_of_each_element(layout: Layout, device: torch.device) -> Tensor:
    row_starts = torch.arange(layout.rows, device=device) * layout.blocks_per_row
    return (row_starts[:, None] + torch.arange(layout.columns, device=device) // layout.block_size).view(-1)


def _encode(moments: Moments, part: Stored) -> None:
    exp_avg, exp_avg_sq, largest = moments
    kept = [exp_avg, exp_avg_sq]
    if part.plan.amsgrad:
        kept.append(exp_avg_sq if largest is None else largest)
    dtype = torch.float64 if part.plan.format is FP64 else torch.float32
    part.plan.format.encode(Moments(*(each.to(dtype).to(part.device) for each in kept)), part.as_tile(), part.noise())
