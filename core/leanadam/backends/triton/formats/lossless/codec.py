"""Mirrors `leanadam/formats/lossless/codec.py`. A thread takes eight symbols, whose bit planes are a byte each.

A directory has an entry of int64 for each page: the length of its headers, and three fields each for the old page and
for the new one. Those are its address, its length, and the address of a running sum of its chunks' lengths. A chunk
writes the length of its body one place further on, so that summing up gives the place where the body starts.

Nothing is read or written past a page's length, whatever its headers say.
"""

import triton
import triton.language as tl

from leanadam.backends.triton import tiles
from leanadam.backends.triton.kernels import find_row, load_tuple
from leanadam.backends.triton.tiles import Tile
from leanadam.formats.lossless import codec, pages

ENTRY, OLD, NEW = tl.constexpr(7), tl.constexpr(1), tl.constexpr(4)
_HEADER_BYTES, _IN_PAGE = tl.constexpr(codec.HEADER_BYTES), tl.constexpr(pages.PAGE // codec.CHUNK)


@triton.jit
def measure_old_pages(table: tl.tensor, CHUNKS: tl.constexpr) -> None:
    """A row is the address of a directory, and the number of its chunks."""
    row, program = find_row(table, 2)
    first, chunks = program * CHUNKS, tl.arange(0, CHUNKS)[:, None, None]
    exists = first + chunks < row[1]
    page, length, header, _, sums = _locate(row[0], first, chunks, exists, OLD)
    halves, places = tl.arange(0, 2)[None, :, None], tl.arange(0, 8)[None, None, :]
    widths = _width(_number(_read_planes(page, length, header + 2 + 3 * halves, 3, 3), places))
    planes = tl.sum(tl.sum(widths, 2, keep_dims=True), 1, keep_dims=True) + _read_byte(page, length, header + 1)
    tl.store(sums + 1, 2 * planes, mask=exists)


@triton.jit
def unpack(tile: Tile, directory: tl.tensor) -> tl.tensor:
    """The symbols, eight to a row. Above their own bits they may have any."""
    page, length, header, body, _ = _locate(directory, tile.first_block, tile.blocks, tile.exists, OLD)
    groups = tl.arange(0, 32)[None, :, None] // 2
    top, offset_width = _read_byte(page, length, header), _read_byte(page, length, header + 1)
    widths = _width(_number(_read_planes(page, length, header + 2 + groups // 8 * 3, 3, 3), groups % 8))
    offsets = body + tl.sum(widths, 1, keep_dims=True) + groups // 8 * offset_width
    tops = top - _number(_read_planes(page, length, offsets, offset_width, 8), groups % 8)
    distances = _read_planes(page, length, body + tl.cumsum(widths, 1) - widths, widths, 8)
    return tops - _number(distances, tl.arange(0, 8)[None, None, :])


@triton.jit
def pack(tile: Tile, directory: tl.tensor, symbols: tl.tensor) -> tl.tensor:
    """Returns whether the new pages exist. Until they do, it only measures them."""
    CHUNKS: tl.constexpr = symbols.shape[0]
    inside, places = (
        tiles.by_block(tile, tile.inside),
        tiles.by_block(tile, (tile.vectors + tile.further) * tile.elements.numel + tile.elements),
    )
    last = tiles.greatest(tl.where(inside, (places << 8) | symbols, 0)) & 0xFF  # which fills a short chunk
    values = tl.reshape(tl.where(inside, symbols, last), (CHUNKS, 16, 16))

    tops = tl.max(values, 2, keep_dims=True)
    top = tl.max(tops, 1, keep_dims=True)
    widths = _width(_bit_length(tops - tl.min(values, 2, keep_dims=True)))
    offset_width = _bit_length(top - tl.min(tops, 1, keep_dims=True))
    planes = tl.sum(widths, 1, keep_dims=True)

    page, length, header, body, sums = _locate(directory, tile.first_block, tile.blocks, tile.exists, NEW)
    has_pages = tl.load(directory.to(tl.pointer_type(tl.int64)) + NEW) != 0
    if has_pages:
        plain = offset_width + planes > 8 * 16
        widths, offset_width, tops = (
            tl.where(plain, 8, widths),
            tl.where(plain, 0, offset_width),
            tl.where(plain, top, tops),
        )
        halves = tl.arange(0, 2)[None, :, None]
        tl.store(page + header + halves, tl.where(halves == 0, top, offset_width).to(tl.uint8), mask=header < length)
        _write_planes(page, length, header + 2 + 3 * halves, 3, tl.minimum(widths, 7), 3)
        offsets = body + 2 * tl.where(plain, 8 * 16, planes) + halves * offset_width
        _write_planes(page, length, offsets, offset_width, top - tops, 8)
        by_half = tl.reshape(tl.broadcast_to(widths, (CHUNKS, 16, 2)), (CHUNKS, 32, 1))
        _write_planes(page, length, body + tl.cumsum(by_half, 1) - by_half, by_half, tops - values, 8)
    else:
        tl.store(sums + 1, 2 * tl.minimum(offset_width + planes, 8 * 16), mask=tile.exists)
    return has_pages


@triton.jit
def _locate(
    directory: tl.tensor, first: tl.tensor, chunks: tl.tensor, exists: tl.tensor, WHICH: tl.constexpr
) -> tl.tuple:
    """The page that has all the chunks, its length, the places of their headers and bodies, and their running sums."""
    entry, in_page = (
        directory.to(tl.pointer_type(tl.int64)) + first // _IN_PAGE * ENTRY,
        (first % _IN_PAGE).to(tl.int32) + chunks,
    )
    page, length, sums = load_tuple(entry + WHICH, 3)
    sums = sums.to(tl.pointer_type(tl.int32))
    bodies = tl.load(entry).to(tl.int32) - tl.load(sums) + tl.load(sums + in_page, mask=exists, other=0)
    length = tl.where(exists, length.to(tl.int32), 0)
    return page.to(tl.pointer_type(tl.uint8)), length, in_page * _HEADER_BYTES, bodies, sums + in_page


@triton.jit
def _read_byte(page: tl.tensor, length: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.load(page + place, mask=place < length, other=0).to(tl.int32)


@triton.jit
def _read_planes(
    page: tl.tensor, length: tl.tensor, start: tl.tensor, width: tl.tensor, MOST: tl.constexpr
) -> tl.tensor:
    """Eight numbers of `width` bits, as the bytes of a word."""
    first, planes = page + start, tl.minimum(length - start, width)
    word = tl.zeros(planes.shape, tl.uint64)
    for plane in range(MOST):
        word |= tl.load(first + plane, mask=plane < planes, other=0).to(tl.uint64) << (8 * plane)
    return _transpose_bits(word)


@triton.jit
def _write_planes(
    page: tl.tensor, length: tl.tensor, start: tl.tensor, width: tl.tensor, numbers: tl.tensor, MOST: tl.constexpr
) -> None:
    """Eight of `numbers` at each start."""
    first, planes = page + start, tl.minimum(length - start, width)
    eights = tl.reshape(numbers & 0xFF, (start.shape[0], start.shape[1], 8)).to(tl.uint64)
    word = _transpose_bits(tl.sum(eights << (8 * tl.arange(0, 8)[None, None, :]).to(tl.uint64), 2, keep_dims=True))
    for plane in range(MOST):
        tl.store(first + plane, (word >> (8 * plane)).to(tl.uint8), mask=plane < planes)


@triton.jit
def _number(word: tl.tensor, place: tl.tensor) -> tl.tensor:
    return (word >> (8 * place).to(tl.uint64)).to(tl.int32) & 0xFF


@triton.jit
def _width(bits: tl.tensor) -> tl.tensor:
    """A header has three bits for it, so 7 stands for 8."""
    return tl.where(bits == 7, 8, bits)


@triton.jit
def _transpose_bits(word: tl.tensor) -> tl.tensor:
    return _swap(_swap(_swap(word, 7, 0x00AA00AA00AA00AA), 14, 0x0000CCCC0000CCCC), 28, 0xF0F0F0F0)


@triton.jit
def _swap(word: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr) -> tl.tensor:
    swapped = (word ^ (word >> SHIFT)) & MASK
    return word ^ swapped ^ (swapped << SHIFT)


@triton.jit
def _bit_length(values: tl.tensor) -> tl.tensor:
    return tl.maximum((values.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126, 0)
