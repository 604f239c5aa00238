"""Mirrors `leanadam/formats/nibbles.py`. An aligned vector's codes are one word, and else two threads share a byte."""

import triton
import triton.language as tl

from leanadam.backends.triton import tiles
from leanadam.backends.triton.tiles import Tile


@triton.jit
def load(tile: Tile, address: tl.tensor) -> tl.tensor:
    pointers, shifts = _locate(tile, address)
    return tiles.by_block(tile, (tl.load(pointers, mask=tile.inside, other=0).to(tl.int32) >> shifts) & 0xF)


@triton.jit
def store(tile: Tile, address: tl.tensor, codes: tl.tensor) -> None:
    pointers, shifts = _locate(tile, address)
    fields = tiles.by_vector(tile, codes) << shifts
    if tile.elements.numel > 1:
        words, mask = tl.sum(fields, 1, keep_dims=True), tile.inside
    else:
        pairs = tl.sum(tl.reshape(fields, (fields.numel // 2, 2)), 1, keep_dims=True)
        words, mask = tl.reshape(tl.broadcast_to(pairs, (pairs.numel, 2)), fields.shape), tile.inside & (shifts == 0)
    tl.store(pointers, words.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def _locate(tile: Tile, address: tl.tensor) -> tl.tuple:
    """Each vector's word, and where each element's code starts in it."""
    VECTOR: tl.constexpr = tile.elements.numel
    if VECTOR > 1:
        pointers, shifts = (
            tiles.pointers_to(tile, address, tl.int32 if VECTOR == 8 else tl.int16, VECTOR),
            4 * tile.elements,
        )
    else:
        places = (tile.start & 1).to(tl.int32) + tile.factors[3] + tile.vectors + tile.further
        pointers, shifts = address.to(tl.pointer_type(tl.int8)) + (tile.start >> 1) + (places >> 1), 4 * (places & 1)
    return pointers, shifts
