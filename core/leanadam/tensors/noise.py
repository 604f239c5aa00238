"""The random bits behind every stochastic rounding. They are part of the checkpoint format.

Each rounding takes the low bits of a word that is a pure function of (seed, stream, step, use, element index).
SplitMix64 (Steele, Lea and Flood, 2014) gives every run of 256 elements an offset and a slope, and the j-th element of
the run gets `offset + j * slope`. Such words are uniform and pairwise independent (Dietzfelbinger, 1996), which is all
that the mean and the variance of rounding errors depend on, and a kernel pays one addition for each.
"""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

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
    mixed = _wrap((value + 1) * _GOLDEN + key)
    mixed = _wrap(_fold(mixed, 30) * _FIRST_MIXER)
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
        self._key = stream_key(seed, stream, step)
        self._indices, self._device = indices, device

    def for_weight(self) -> Tensor:
        return self._draw(use=0, bits=16)

    def for_exp_avg(self) -> Tensor:
        return self._draw(use=1, bits=24)

    def for_exp_avg_sq(self) -> Tensor:
        return self._draw(use=2, bits=23)

    def _draw(self, use: int, bits: int) -> Tensor:
        first, rows, columns, gap = self._indices
        if gap:
            starts = first + torch.arange(rows, device=self._device).unsqueeze(1) * (columns + gap)
            indices = (starts + torch.arange(columns, device=self._device)).view(-1)
            words = self._words(use, indices >> 8, (indices & (RUN - 1)).int())
        else:
            runs = torch.arange(first // RUN, -(-(first + rows * columns) // RUN), device=self._device)
            words = self._words(use, runs.unsqueeze(1), torch.arange(RUN, dtype=torch.int32, device=self._device))
            words = words.view(-1)[first % RUN :][: rows * columns]
        return words & ((1 << bits) - 1)

    def _words(self, use: int, runs: Tensor, places: Tensor) -> Tensor:
        hashes = _absorb(_absorb(self._key, use), runs)
        return (hashes & 0xFFFFFF).int() + places * ((hashes >> 32) & 0xFFFFFF).int()
