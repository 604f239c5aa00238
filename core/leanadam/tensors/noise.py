"""The random bits behind every stochastic rounding. They are part of the checkpoint format.

Each rounding takes the low bits of a word that is a pure function of (seed, stream, step, use, element index).
SplitMix64 (Steele, Lea and Flood, 2014) gives every run of 256 elements an offset and a slope, and the j-th element of
the run gets `offset + j * slope`. Such words are uniform and pairwise independent (Dietzfelbinger, 1996), which is all
that the mean and the variance of rounding errors depend on, and a kernel pays one addition for each.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from leanadam.tensors.layout import ceil_div
from leanadam.tensors.ranges import joined

RUN = 256

_Word = TypeVar("_Word", int, Tensor)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


_GOLDEN, _FIRST_MIXER, _SECOND_MIXER = map(_signed, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _wrap(value: _Word) -> _Word:
    return _signed(value) if isinstance(value, int) else value


def _fold(value: _Word, shift: int) -> _Word:
    return value ^ ((value >> shift) & ((1 << (64 - shift)) - 1))


def _absorb(key: int, value: _Word) -> _Word:
    """One SplitMix64 output, in two's complement so that it serves Python integers and int64 tensors alike."""
    return _mix(_wrap((value + 1) * _GOLDEN + key))


def _mix(value: _Word) -> _Word:
    mixed = _wrap(_fold(value, 30) * _FIRST_MIXER)
    mixed = _wrap(_fold(mixed, 27) * _SECOND_MIXER)
    return _fold(mixed, 31)


def stream_key(seed: int, stream: int, step: int) -> int:
    return _absorb(_absorb(_absorb(0, seed), stream), step)


def stream_with_key(key: int, seed: int, step: int) -> int:
    """The inverse of `stream_key`. With this stream, state keeps its random bits under another seed or step count."""
    return _quotient(_unmix(_unmix(key) - (step + 1) * _GOLDEN) - _absorb(0, seed) - _GOLDEN, _GOLDEN)


def _unmix(output: int) -> int:
    mixed = _quotient(_unfold(_signed(output), 31), _SECOND_MIXER)
    return _unfold(_quotient(_unfold(mixed, 27), _FIRST_MIXER), 30)


def _unfold(value: int, shift: int) -> int:
    return _fold(_fold(value, shift), 2 * shift)


def _quotient(value: int, odd_divisor: int) -> int:
    return _signed(value * pow(odd_divisor, -1, 2**64))


class Indices(NamedTuple):
    """Rows of consecutive elements, with `gap` others between two rows."""

    first: int
    rows: int
    columns: int
    gap: int


class Noise:
    """The random bits of some elements at one step."""

    def __init__(self, seed: int, stream: int, step: int, indices: Indices, device: torch.device) -> None:
        self._parts, self._device = [(stream_key(seed, stream, step), indices)], device

    @staticmethod
    def joined(noises: Sequence[Noise]) -> Noise:
        """The bits of all of these, end to end. If there are several, none may have a gap."""
        whole = copy.copy(noises[0])
        whole._parts = [part for noise in noises for part in noise._parts]
        return whole

    def for_weight(self) -> Tensor:
        return self._draw(use=0) & 0xFFFF

    def for_exp_avg(self) -> Tensor:
        return self._draw(use=1) & 0xFFFFFF

    def for_exp_avg_sq(self) -> Tensor:
        return self._draw(use=2) & 0x7FFFFF

    def _draw(self, use: int) -> Tensor:
        key, (first, rows, columns, gap) = self._parts[0]
        if not gap:
            return self._draw_ranges(use)
        # A row is cut into stretches as long as a run. Each stretch starts in one run, and may end in the next.
        starts = first + torch.arange(rows, device=self._device).view(-1, 1, 1) * (columns + gap)
        runs = (starts >> 8) + torch.arange(ceil_div(columns, RUN) + 1, device=self._device).unsqueeze(1)
        places = (starts & (RUN - 1)).int() + torch.arange(min(columns, RUN), dtype=torch.int32, device=self._device)
        lines = _lines(_absorb(_absorb(key, use), runs))
        offsets, slopes = (torch.where(places < RUN, each[:, :-1], each[:, 1:]) for each in lines)
        return offsets.add_(slopes.mul_(places & (RUN - 1))).view(rows, -1)[:, :columns].reshape(-1)

    def _draw_ranges(self, use: int) -> Tensor:
        """Draws whole runs, and cuts each part's elements out of them."""
        spans = [(first % RUN, rows * columns) for _, (first, rows, columns, _) in self._parts]
        counts = [ceil_div(skipped + size, RUN) for skipped, size in spans]
        strides = torch.arange(max(counts), device=self._device) * _GOLDEN
        origins = [_signed((each.first // RUN + 1) * _GOLDEN + _absorb(key, use)) for key, each in self._parts]
        hashes = _mix(joined([strides[:count] + origin for count, origin in zip(counts, origins, strict=True)]))
        offsets, slopes = _lines(hashes.unsqueeze(1))
        words = (offsets + torch.arange(RUN, dtype=torch.int32, device=self._device) * slopes).view(-1)
        if len(words) == sum(size for _, size in spans):
            return words
        starts = itertools.accumulate((count * RUN for count in counts), initial=0)
        return joined([words.narrow(0, start + skip, size) for start, (skip, size) in zip(starts, spans, strict=False)])


def _lines(hashes: Tensor) -> tuple[Tensor, Tensor]:
    """Each run's offset and slope."""
    return (hashes & 0xFFFFFF).int(), ((hashes >> 32) & 0xFFFFFF).int()
