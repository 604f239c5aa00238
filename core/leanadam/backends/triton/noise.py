"""Mirrors `leanadam/tensors/noise.py`.

Hashing is dear, so a program does it once, for all its runs of 256 elements. Half of a warp's threads keep a run's
offset each, and the other half its slope. A tile then fetches its hashes from the threads that hold them.
"""

import triton
import triton.language as tl

from leanadam.backends.triton.tiles import Tile, by_block, look_up
from leanadam.tensors import noise

RUN = tl.constexpr(noise.RUN)

WEIGHT, SIGNED, POSITIVE, LAST_SIGNED = map(tl.constexpr, range(4))
"""What random bits are for. The last are the bits that `SIGNED` had in the step before, which undo a dither."""


@triton.jit
def hash_runs(seed: tl.tensor, stream: tl.tensor, count: tl.tensor, first: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """For each use, in the step that follows `count` others, from the run `first` on."""
    lanes = tl.arange(0, LANES)
    key = _absorb(_absorb(tl.zeros((), tl.uint64), seed), stream)
    keys = _absorb(_absorb(key, count + (lanes != LAST_SIGNED)), tl.where(lanes == LAST_SIGNED, SIGNED, lanes))
    hashes: tl.tuple = ()
    for use in tl.static_range(4):
        both = _absorb(look_up(keys, tl.full((LANES,), use, tl.int32)), first + lanes % (LANES // 2))
        hashes += (tl.where(lanes < LANES // 2, both, both >> 32).to(tl.uint32),)
    return hashes


@triton.jit
def draw(tile: Tile, USE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The low `BITS` of each element's word. A vector lies within one run.

    They are summed at the top of a register and shifted down, since one instruction can shift and add, but none can
    mask and add.
    """
    hashes, places = tile.hashes[USE] << (32 - BITS), tile.indices % RUN
    runs = (tile.indices // RUN % (hashes.numel // 2)).to(tl.int32)  # which only vectors that aren't real go past
    offsets, slopes = look_up(hashes, runs), look_up(hashes, runs + hashes.numel // 2)
    return by_block(tile, (offsets + places * slopes + tile.elements.to(tl.uint32) * slopes) >> (32 - BITS)).to(
        tl.int32
    )


@triton.jit
def _absorb(key: tl.tensor, value: tl.tensor) -> tl.tensor:
    mixed = key + (value.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    return mixed ^ (mixed >> 31)
