"""Groups and entries that bitsandbytes' Adam, AdamW and Lion classes continue. It is not needed to write them.

Its classes go by each entry's dtype, whatever bits they were built with. Entries are flat, which versions that nest
them read too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.checkpoint.foreign import BNB_BLOCK, is_quantised
from leanadam.checkpoint.saved import SavedState
from leanadam.formats import FACTORED, FP32
from leanadam.formats.coding import Coding
from leanadam.formats.dense import Dense
from leanadam.options.checks import number
from leanadam.options.groups import GROUP_KEYS, rule_of
from leanadam.state.convert import decode_into
from leanadam.state.source import Source
from leanadam.tensors.layout import ceil_div
from leanadam.weights import NEAREST

_CODES = Dense("bitsandbytes", {}, torch.uint8)
_NARROW = ("int8", "fp8", "int4", FACTORED["int8"].name, FACTORED["int4"].name)
_SMALLEST_TENSOR = 4096  # its default `min_8bit_size`
_PIECE = 512 * BNB_BLOCK
_LACKING = {"amsgrad": True, "maximize": True, "bias_correction": False}


def translate_group(group: Mapping[str, Any]) -> dict[str, Any]:
    """Raises if bitsandbytes would take other steps from here."""
    rule = rule_of({"rule": "adam", **group}).name
    lacking = [] if rule in ("adam", "lion") else [f"the '{rule}' rule"]
    lacking += [f"{key}={value}" for key, value in _LACKING.items() if group.get(key, not value) == value]
    if group.get("decoupled_weight_decay") is False and group["weight_decay"]:
        lacking.append("L2 weight decay, since even its Adam decouples it")
    if lacking:
        raise ValueError(f"bitsandbytes can't continue this run: it lacks {' and '.join(lacking)}.{_instead(rule)}")
    kept = {key: value for key, value in group.items() if key not in (*GROUP_KEYS, *_LACKING, "decoupled_weight_decay")}
    rates = {
        key: number(key, kept[key], -math.inf) for key in ("lr", "initial_lr") if isinstance(kept.get(key), Tensor)
    }
    return {"eps": 0.0} | kept | rates  # its Lion looks `eps` up too


def coding_for(state: SavedState, bits: int | None) -> Coding:
    """Of the entry's large tensors, for a placement to allocate. Without `bits`, what had 8 or fewer gets 8."""
    if state.stand_in.dtype == torch.float64:
        raise ValueError(f"bitsandbytes can't continue this run: {state.name} is float64.{_instead('adam')}")
    if bits is None:
        is_narrow = state.format in _NARROW or is_quantised(state.entry)
    else:
        is_narrow = bits == 8 and math.prod(state.shape) >= _SMALLEST_TENSOR
    return Coding(_CODES if is_narrow else FP32, NEAREST, 1, rule_of({"rule": "adam", **state.group}).buffers[:1])


def write_entry(source: Source, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """Fills `outputs`, the tensors of `coding_for`, and returns the entry that holds them."""
    # A count in a tensor would be cast to the parameter's dtype.
    entry = {"step": source.step} | {f"state{n}": tensor for n, tensor in enumerate(outputs.values(), 1)}
    if (first := next(iter(outputs.values()))).dtype == torch.float32:
        decode_into(outputs, source)
        return entry
    levels = [_dynamic_levels(signed=n == 0) for n in range(len(outputs))]
    scales = [torch.empty(ceil_div(first.numel(), BNB_BLOCK)) for _ in outputs]
    for start in range(0, first.numel(), _PIECE):
        stop = min(start + _PIECE, first.numel())
        moments = _finite(source.moments(start, stop)[: len(outputs)])
        for moment, output, own_levels, own_scales in zip(moments, outputs.values(), levels, scales, strict=True):
            blocks = slice(start // BNB_BLOCK, ceil_div(stop, BNB_BLOCK))
            output.view(-1)[start:stop], own_scales[blocks] = _quantised(moment, own_levels)
    for n, (own_levels, own_scales) in enumerate(zip(levels, scales, strict=True), 1):
        entry |= {f"qmap{n}": own_levels, f"absmax{n}": own_scales}
    return entry


def _instead(rule: str) -> str:
    return " Use --to torch." if rule == "adam" else ""


def _finite(moments: Sequence[Tensor]) -> list[Tensor]:
    """A non-finite scale would spoil its whole block, so such an element starts afresh."""
    is_finite = torch.stack([moment.isfinite() for moment in moments]).all(dim=0)
    return [torch.where(is_finite, moment.float(), 0) for moment in moments]


def _quantised(values: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The index of the nearest level to each value over its block's scale, and the scales.

    Only zero becomes zero. Otherwise Adam could divide a first moment by `eps` alone, and Lion would lose a sign.
    """
    blocks = torch.nn.functional.pad(values, (0, -len(values) % BNB_BLOCK)).view(-1, BNB_BLOCK)
    scales = blocks.abs().amax(dim=1)
    ratios = blocks / torch.where(scales > 0, scales, 1)[:, None]
    codes = torch.bucketize(ratios, (levels[:-1] + levels[1:]) / 2)
    codes = torch.where(levels[codes] == 0, codes + blocks.sign().long(), codes).clamp(min=0)
    return codes.view(-1)[: len(values)], scales


@functools.cache
def _dynamic_levels(signed: bool) -> Tensor:
    """The 256 levels of Dettmers et al., 2022: 0, 1, and seven decades, each with twice as many as the one below."""
    decades = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2 ** (decade + (not signed)) + 1)
        decades.append(10 ** (decade - 6) * ((edges[:-1] + edges[1:]) / 2))
    sizes = torch.cat(decades)
    return torch.cat([-sizes.flip(0) if signed else sizes[:0], torch.zeros(1), sizes, torch.ones(1)])
