"""Reads an entry of `optimizer.state` that someone has edited, copied or made. It moves nothing."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanadam.formats import FORMATS_BY_ID, formats_for
from leanadam.formats.buffers import moment_names
from leanadam.formats.coding import PARAMETER_DTYPES, Coding
from leanadam.formats.dense import Dense
from leanadam.formats.stored import Stored
from leanadam.rules import Rule
from leanadam.state.marks import marked_coding, read_values, refuse_damage
from leanadam.state.shown import WAY_OUT, unpack_marks, unwrapped
from leanadam.state.source import Source
from leanadam.state.values import UnreadableError, local_part, read_step, read_tensor
from leanadam.tensors.layout import TILE
from leanadam.tensors.shards import Shard
from leanadam.tensors.subclasses import plain
from leanadam.weights import WIDE

_DENSE = {each.dtype: each for each in FORMATS_BY_ID.values() if isinstance(each, Dense)}


def way_out(coding: Coding) -> str:
    return f"This parameter has state='{coding.format.name}'. {WAY_OUT}"


def read_live(
    entry: Mapping[Any, Any], param: Tensor, shard: Shard, rule: Rule, seed: int, last: Stored | None, count: int | None
) -> Source:
    """`last` is the parameter's state as the optimizer left it, after `count` steps. It may lack its moments."""
    blank = _without_moments(entry, param, shard, rule, last)
    entry = {key: value for key, value in entry.items() if value is not None or key == "marks"}
    coded, given = _read_moments(entry, param, shard, rule)
    step = read_step(entry.get("step", 0))
    if coded.stored:
        source = _with_stored(blank, coded.stored.recounted(coded.step, seed, step), step).with_moments(given)
    elif given:
        # The random bits go on where they were, whatever `step` now says.
        stream = last and last.recounted(step if count is None else count, seed, step).stream
        source = _with_dense(blank, given, step, param, shard, rule)._replace(stream=stream)
    else:
        return blank._replace(step=step)

    if step == 0 and _is_zero(source, math.prod(shard.local_shape)):  # a reset
        return blank._replace(stored=None if coded.stored else source.stored)  # someone may hold dense tensors
    if "step" not in entry:
        raise UnreadableError("it lacks ['step']")
    return source._replace(is_made_up=bool(given))


def read_codes(entry: Mapping[Any, Any], shard: Shard, rule: Rule, param: Tensor) -> Source:
    """The moments that an entry's marks describe, at the step that wrote them. None, if they have been reset."""
    marks = unpack_marks(unwrapped(entry.get("marks")))
    codes = {name: unwrapped(entry[name]) for name in _code_names(entry, rule) if entry[name] is not None}
    if codes and "marks" not in entry:
        raise UnreadableError(f"{sorted(codes)} are codes, and their 'marks' are missing")
    if not (marks and codes):
        return Source()
    coding = dataclasses.replace(marked_coding(codes | marks, rule), weights=WIDE)
    stored = Stored.empty(coding, shard, param.device, param.dtype, marks["seed"], marks["stream"])
    stored = stored._replace(tensors=read_values(codes, coding.specs, stored, param))
    refuse_damage(stored)
    return Source.of(stored, marks["step"], {})


def _read_moments(
    entry: Mapping[Any, Any], param: Tensor, shard: Shard, rule: Rule
) -> tuple[Source, dict[str, Tensor]]:
    """Those that it holds as codes, and those given under torch's names, which win. Together they are all, or none."""
    names = moment_names(rule.buffers_in(entry))
    given = {name: _read_moment(name, entry[name], param, shard) for name in names if name in entry}
    coded = read_codes(entry, shard, rule, param) if len(given) < len(names) else Source()
    if "marks" in entry and not coded.names:  # zeroing them has reset all but what has been assigned since
        given = {name: given.get(name, torch.zeros((), device="cpu").expand(shard.local_shape)) for name in names}
    missing = [name for name in names if name not in (*coded.names, *given)]
    if missing and (coded.names or given):
        raise UnreadableError(f"it lacks {missing}")
    return coded, given


def _read_moment(name: str, value: Any, param: Tensor, shard: Shard) -> Tensor:
    value = local_part(name, unwrapped(value), param)
    value = plain(value) if isinstance(value, Tensor) else value
    return read_tensor(name, value, shard.local_shape, PARAMETER_DTYPES, expanded=True)


def _without_moments(entry: Mapping[Any, Any], param: Tensor, shard: Shard, rule: Rule, last: Stored | None) -> Source:
    """Other people's keys, and the weights' extra bits, which outlast the moments unless the parameter is resized."""
    mode, extra_bits = WIDE, {}
    if last and last.layout.shape == shard.local_shape:
        mode = last.coding.weights
        extra_bits = read_values({**last.tensors, **entry}, mode.specs, last, param)
    own = {"step", "marks", *moment_names(rule.buffers), *extra_bits, *_code_names(entry, rule)}
    return Source(weights=mode, extra_bits=extra_bits, others={k: v for k, v in entry.items() if k not in own})


def _with_dense(blank: Source, given: dict[str, Tensor], step: int, param: Tensor, shard: Shard, rule: Rule) -> Source:
    """If all have the dtype of one dense format, the tensors themselves can become the state."""
    dtype, *other_dtypes = {each.dtype for each in given.values()}
    if other_dtypes or dtype not in _DENSE:
        return blank._replace(step=step).with_moments(given)
    empty = Stored.empty(Coding(_DENSE[dtype], WIDE, 1, rule.buffers_in(given)), shard, param.device, param.dtype)
    return _with_stored(blank, empty._replace(tensors=given), step)


def _with_stored(blank: Source, moments: Stored, step: int) -> Source:
    coding = dataclasses.replace(moments.coding, weights=blank.weights)
    return Source.of(
        moments._replace(coding=coding, tensors={**moments.tensors, **blank.extra_bits}), step, blank.others
    )


def _code_names(entry: Mapping[Any, Any], rule: Rule) -> set[str]:
    """Without marks, a name as plain as "scales" is somebody else's."""
    coded = (each for each in formats_for(rule.buffers) if not each.is_dense)
    specs = (spec for each in coded for spec in each.specs(rule.buffers) if "marks" in entry or not spec.per_block)
    return {spec.name for spec in specs if spec.name in entry}


def _is_zero(source: Source, size: int) -> bool:
    ranges = ((start, min(start + TILE, size)) for start in range(0, size, TILE))
    return not any(moment.any() for each in ranges for moment in source.moments(*each))
