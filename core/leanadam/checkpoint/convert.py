"""Moves state from one format, weight mode or blocking to another, a tile at a time."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from leanadam.formats import FP64
from leanadam.layout import Layout, Per, Tile
from leanadam.rules import Moments
from leanadam.stored import Stored
from leanadam.strided import read_range


def convert(source: Stored, target: Stored) -> None:
    """Fills `target`, which starts as zeros. What needs no re-encoding is copied bit for bit."""
    same_coding = (source.plan.format, source.plan.amsgrad) == (target.plan.format, target.plan.amsgrad)
    if same_coding and source.layout == target.layout:
        for spec in target.plan.moment_specs:
            target.tensors[spec.name].copy_(source.tensors[spec.name])
        return
    for tile in target.tiles():
        part = target.cut(tile)
        if not (same_coding and source.plan.block_size == 1 and _regroup(source, tile, part)):
            _encode(source.moments(tile.start, tile.stop), part)


def spread(source: Stored) -> Stored:
    """The same state with a block to each element, which can be sharded in any way. Codes are shared, not copied."""
    plan = dataclasses.replace(source.plan, block_size=1)
    layout = Layout(source.layout.shape, 1, by_row=False)
    tensors = dict(source.tensors)
    for spec in plan.specs:
        if spec.per is Per.BLOCK:
            tensors[spec.name] = torch.empty(spec.shape(layout), dtype=spec.dtype, device=source.device)
            for tile in source.tiles():
                part = source.cut(tile)
                per_element = part.tensors[spec.name].view(-1, spec.width)[_block_of_each_element(part)]
                tensors[spec.name].view(-1, spec.width)[tile.start : tile.stop] = per_element
    return source._replace(plan=plan, layout=layout, tensors=tensors)


def _regroup(source: Stored, tile: Tile, part: Stored) -> bool:
    """Undoes `spread` for one tile, if its blocks lie where they lay before."""
    for spec in part.plan.moment_specs:
        target = part.tensors[spec.name].view(-1, spec.width)
        value = read_range(source.tensors[spec.name], tile.start * spec.width, tile.stop * spec.width)
        value = value.view(-1, spec.width).to(target.device)
        if spec.per is Per.BLOCK:
            blocks = _block_of_each_element(part).to(target.device)
            target[blocks] = value
            if not torch.equal(target[blocks], value):
                return False
        else:
            target.copy_(value)
    return True


def _block_of_each_element(part: Stored) -> Tensor:
    layout = part.layout
    row_starts = torch.arange(layout.rows, device=part.device) * layout.blocks_per_row
    return (row_starts[:, None] + torch.arange(layout.columns, device=part.device) // layout.block_size).view(-1)


def _encode(moments: Moments, part: Stored) -> None:
    exp_avg, exp_avg_sq, largest = moments
    kept = [exp_avg, exp_avg_sq]
    if part.plan.amsgrad:
        kept.append(exp_avg_sq if largest is None else largest)
    dtype = torch.float64 if part.plan.format is FP64 else torch.float32
    part.plan.format.encode(Moments(*(each.to(dtype).to(part.device) for each in kept)), part.as_tile(), part.noise())
