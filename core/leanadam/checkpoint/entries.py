"""Reads one parameter's entry of a checkpoint, whoever wrote it, without trusting it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from leanadam.checkpoint.foreign import author, first_moment, read_foreign
from leanadam.checkpoint.gathered import with_bits, without_bits
from leanadam.checkpoint.shares import share_of
from leanadam.formats import formats_for
from leanadam.formats.factors import COLUMNS, ROWS
from leanadam.formats.stored import Stored
from leanadam.options.checks import integer
from leanadam.rules import Rule
from leanadam.state.entry import ParamState
from leanadam.state.live import read_live
from leanadam.state.marks import MARKS, MIXED, marked_coding, read_values, refuse_damage
from leanadam.state.shown import unwrapped
from leanadam.state.source import Source
from leanadam.state.values import UnreadableError, read_step
from leanadam.tensors.shards import Shard, is_distributed
from leanadam.tensors.specs import TensorSpec
from leanadam.weights import WEIGHT_MODES


def is_ours(entry: Mapping[str, Any]) -> bool:
    return any(mark in entry for mark in MARKS)


def read_entry(entry: Any, param: Tensor, shard: Shard, rule: Rule, seed: int) -> Source:
    """It shares the entry's tensors."""
    if not isinstance(entry, Mapping):
        raise UnreadableError(f"its state is a {type(entry).__name__}, not a dict")
    entry = entry.as_saved() if isinstance(entry, ParamState) else entry
    if _is_unsharded(entry, shard, rule):
        return share_of(read_entry(entry, param, Shard.whole(shard.shape), rule, seed), shard)
    if is_ours(entry):
        return _read_marked({key: unwrapped(value) for key, value in entry.items()}, param, shard, rule, seed)
    if "marks" in entry or ("step" not in entry and first_moment(entry) is None):  # a copy of a live entry
        return read_live(entry, param, shard, rule, seed, None, None)
    return with_bits(read_foreign(without_bits(entry), param, shard.local_shape, rule), entry, shard.local_shape)


def read_if_saved(entry: Mapping[Any, Any], param: Tensor, shard: Shard, rule: Rule, seed: int) -> Source | None:
    """Wrappers such as ZeroRedundancyOptimizer put a checkpoint's entries straight into `optimizer.state`."""
    is_whole = "marks" not in entry and _is_unsharded(entry, shard, rule)
    is_saved = all(mark in entry for mark in MARKS) or author(entry) != "torch" or is_whole
    return read_entry(entry, param, shard, rule, seed) if is_saved else None


def claimed_shape(entry: Mapping[str, Any], rule: Rule, plain_only: bool = False) -> tuple[int, ...] | None:
    """The shape of the parameter that an entry is for. With `plain_only`, `None` if the entry is of DTensors."""
    value, width = first_moment(entry), 1
    if is_ours(entry) and marked_coding(entry, rule).is_factored:
        rows, columns = (unwrapped(entry.get(spec.name)) for spec in (ROWS, COLUMNS))
        if not (_has_shape(rows, plain_only) and _has_shape(columns, plain_only)):
            return None
        return tuple(map(max, rows.shape, columns.shape))
    if is_ours(entry):
        spec = next(spec for spec in marked_coding(entry, rule).specs if not spec.per_block)
        value, width = unwrapped(entry.get(spec.name)), spec.width
    if not _has_shape(value, plain_only):
        return None
    return tuple(value.shape if width == 1 else value.shape[:-1])


def _has_shape(value: Any, plain_only: bool) -> bool:
    return isinstance(value, Tensor) and not (value.is_nested or (plain_only and is_distributed(value)))


def _is_unsharded(entry: Mapping[str, Any], shard: Shard, rule: Rule) -> bool:
    """Whether it holds the whole of a parameter that this rank has only a part of."""
    return shard.distributed and claimed_shape(entry, rule, plain_only=True) == shard.shape != shard.local_shape


def _read_marked(entry: Mapping[str, Any], param: Tensor, shard: Shard, rule: Rule, seed: int) -> Source:
    stream = integer("stream mark", entry.get("stream"), -(2**63), 2**63 - 1)
    stored = Stored.empty(marked_coding(entry, rule), shard, param.device, param.dtype, seed, stream)
    stored = stored._replace(tensors=read_values(entry, stored.coding.specs, stored, param))
    refuse_damage(stored)
    others = {key: value for key, value in entry.items() if key not in ("step", "marks", *MARKS, *stored.tensors)}
    if strays := sorted(
        {spec.name for spec in _all_specs(rule) if getattr(others.get(spec.name), "dtype", None) == spec.dtype}
    ):
        raise UnreadableError(
            f"its state is marked state='{stored.coding.format.name}', and has the keys {strays} too", MIXED
        )
    return Source.of(stored, read_step(entry.get("step")), others)


def _all_specs(rule: Rule) -> Iterator[TensorSpec]:
    """Of every format that could hold the rule's state, and of every weight mode."""
    yield from (spec for each in formats_for(rule.buffers) for spec in each.specs(rule.buffers))
    yield from (spec for mode in WEIGHT_MODES.values() for spec in mode.specs)
