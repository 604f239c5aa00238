"""Composes the step's kernel from a rule, a format and a weight mode, and shapes its tiles."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton

from leanadam.backends.triton import formats, rules, weights
from leanadam.backends.triton.kernels import DTYPES, WIDEST_ACCESS, Kernel
from leanadam.backends.triton.parts import Part
from leanadam.backends.triton.step import step
from leanadam.backends.triton.tiles import IN_THREAD
from leanadam.formats.coding import Coding
from leanadam.rules import Rule
from leanadam.tensors.noise import RUN

_PLAIN_BLOCK = 256  # for a format with no scales


class Family(NamedTuple):
    """The tensors that share a kernel: one for those that are aligned, and one for the others."""

    rule: Rule
    coding: Coding
    dtype: torch.dtype
    grad_dtype: torch.dtype


class Shape(NamedTuple):
    block_size: int
    vector: int
    """Elements that a thread moves at once."""
    in_tile: int
    """Blocks."""
    in_program: int
    """The most blocks. A warp's threads hold the bounds of the blocks, and the hashes of the runs that they touch."""
    warps: int


@functools.cache
def shape_of(family: Family, aligned: bool, warp_size: int) -> Shape:
    """A tile is one warp's unless a block is longer, so that reductions need no barrier."""
    coding = family.coding
    block_size = coding.block_size if coding.has_scales else _PLAIN_BLOCK
    widths = (spec.width * spec.dtype.itemsize for spec in coding.specs if not (spec.per_block or spec.is_shared))
    vector = WIDEST_ACCESS // max(family.dtype.itemsize, family.grad_dtype.itemsize, *widths) if aligned else 1
    padded = triton.next_power_of_2(block_size)
    in_tile, warps = max(IN_THREAD.value * warp_size // padded, 1), max(padded // (IN_THREAD.value * warp_size), 1)
    in_program = min(warp_size - 1, (warp_size // 2 - 1) * RUN // block_size) // in_tile * in_tile
    return Shape(block_size, vector, in_tile, in_program, warps)


@functools.cache
def kernel_of(family: Family, aligned: bool, warp_size: int) -> Kernel:
    (rule, coding, dtype, grad_dtype), shape = family, shape_of(family, aligned, warp_size)
    vectors = triton.next_power_of_2(shape.block_size) // shape.vector
    constants = {
        "RULE": Part(update=rules.RULES[rule.name].update.value, scalars=len(rule.ScalarRow._fields), stage=rule.stage),
        "STATE": formats.part_for(coding),
        "WEIGHTS": Part(mode=weights.MODES[coding.weights.name], dtype=DTYPES[dtype], grad_dtype=DTYPES[grad_dtype]),
        "SHAPE": Part(blocks=shape.in_tile, vectors=vectors, vector=shape.vector, lanes=warp_size),
    }
    # A kernel that moves few bytes needs the most warps in flight, and 64 registers allow as many as an H100 can hold.
    is_light = aligned and len(coding.buffers) == 1 and not (coding.weights.specs or coding.resized)
    return Kernel(step, constants, shape.warps, 64 if is_light else 255)
