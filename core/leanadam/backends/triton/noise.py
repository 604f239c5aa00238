"""Mirrors `leanadam/noise.py`. A vector lies within one run, and so takes one hash."""

import triton
import triton.language as tl


@triton.jit
def absorb(key: tl.tensor, value: tl.tensor) -> tl.tensor:
    mixed = key + (value + 1) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    return mixed ^ (mixed >> 31)


@triton.jit
def keys_of_step(seed: tl.tensor, stream: tl.tensor, step: tl.tensor) -> tl.tuple:
    """For the last step's `exp_avg`, and for this one's weight, `exp_avg` and `exp_avg_sq`."""
    zero = tl.zeros((), tl.uint64)
    key = absorb(absorb(zero, seed.to(tl.uint64)), stream.to(tl.uint64))
    before, after = absorb(key, step.to(tl.uint64)), absorb(key, step.to(tl.uint64) + 1)
    return absorb(before, zero + 1), absorb(after, zero), absorb(after, zero + 1), absorb(after, zero + 2)


@triton.jit
def draw(key: tl.tensor, first: tl.tensor, within: tl.tensor) -> tl.tensor:
    """Whole words, of which a rounding takes the low bits. `first` is the index of each vector's first element."""
    hashes = absorb(key, first >> 8)
    return hashes.to(tl.int32) + ((first & 255).to(tl.int32) + within) * (hashes >> 32).to(tl.int32)
