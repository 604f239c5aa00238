"""The marks that say how an entry's tensors are coded, and reading the tensors by them without trusting either."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from leanadam.formats import FORMATS_BY_ID, formats_for
from leanadam.formats.buffers import Factored
from leanadam.formats.coding import LARGEST_BLOCK, Coding
from leanadam.formats.stored import Stored
from leanadam.options.checks import integer
from leanadam.rules import Rule
from leanadam.state.values import START_AFRESH, UnreadableError, local_part, read_tensor
from leanadam.tensors.shifts import fast_shifts
from leanadam.tensors.specs import TensorSpec
from leanadam.weights import WEIGHT_MODES_BY_ID

VERSION = 1

MARKS = ("version", "format", "block_size", "weights", "stream")
"""Their keys in a checkpoint's entry, where each is an integer."""

MIXED = (
    "the checkpoint is damaged, or torch.distributed.checkpoint loaded it into a flattened or copied state dict of an "
    "optimizer with other options, and so could not convert it. Use those that it was saved with"
)


def marks(stored: Stored) -> dict[str, int]:
    coding = stored.coding
    return dict(
        zip(MARKS, (VERSION, coding.format_id, coding.block_size, coding.weights.id, stored.stream), strict=True)
    )


def marked_coding(entry: Mapping[str, Any], rule: Rule) -> Coding:
    version = integer("version mark", entry.get("version"), 1, 2**31)
    format_id = integer("format mark", entry.get("format"), 0, 2**31) if version <= VERSION else None
    weights_id = integer("weights mark", entry.get("weights"), 0, 2**31) if version <= VERSION else None
    if format_id not in FORMATS_BY_ID or weights_id not in WEIGHT_MODES_BY_ID:
        raise ValueError(
            f"its state (version {version}, format {entry.get('format')}, weights {entry.get('weights')}) was "
            f"written by a newer leanadam than this one, which reads version {VERSION}: upgrade leanadam"
        )
    state_format = FORMATS_BY_ID[format_id]
    buffers = (Factored(),) if Factored in state_format.ids else rule.buffers_in(entry)
    if state_format not in formats_for(rule.buffers) or state_format.ids.get(type(buffers[0])) != format_id:
        raise UnreadableError(f"its state is not the '{rule.name}' rule's", f"it can't be read. {START_AFRESH}")
    block_size = integer("block_size mark", entry.get("block_size"), 1, state_format.block_size(LARGEST_BLOCK))
    if block_size not in (1, state_format.block_size(block_size)):
        raise UnreadableError(f"state='{state_format.name}' has no block size of {block_size}")
    return Coding(state_format, WEIGHT_MODES_BY_ID[weights_id], block_size, buffers)


def read_values(entry: Mapping[str, Any], specs: Iterable[TensorSpec], empty: Stored, param: Tensor) -> dict[str, Any]:
    """The entry's own tensors, if they are as declared."""

    def check(spec: TensorSpec, value: Any, shape: tuple[int, ...] | None) -> Tensor:
        # fairseq saves 16-bit floats as fp32, which loses nothing.
        dtypes = (spec.dtype, torch.float32) if spec.dtype == torch.bfloat16 else (spec.dtype,)
        return read_tensor(
            spec.name, local_part(spec.name, value, param, spec.summed_dims(empty.layout)), shape, dtypes
        )

    if missing := [spec.name for spec in specs if spec.name not in entry]:
        raise UnreadableError(
            f"its state is marked state='{empty.coding.format.name}', weights='{empty.coding.weights.name}', and lacks "
            f"the keys {missing}",
            MIXED,
        )
    return {spec.name: spec.check(entry[spec.name], empty.layout, functools.partial(check, spec)) for spec in specs}


def refuse_damage(stored: Stored) -> None:
    # A swap may keep some tensors on the host and the others on the device.
    device = next((each.device for each in stored.all_tensors() if not each.is_cpu), stored.rests_on())
    for tile in stored.tiles(2**24):  # only a sliver of each is read, and each costs a wait for the device
        with fast_shifts(device):
            damage = stored.coding.format.damage(stored.cut(tile))
        if damage:
            raise UnreadableError(damage)
