"""Mirrors `leanadam/formats/pages.py`. Each way takes two passes: one measures the chunks, and one moves them.

A row is a page: its address and length, the address and count of its symbols, and the address of its chunks' ends.
The first pass fills those with the lengths of the chunks' bodies, which are summed up before the second.
"""

import triton
import triton.language as tl

from leanadam.backends.triton.launch import find_row


@triton.jit
def unpack(table: tl.tensor, CHUNKS: tl.constexpr, MEASURE: tl.constexpr) -> None:
    """Reads nothing past a page's length, whatever its headers say."""
    page, length, symbols, size, ends, chunks = _read_row(table, CHUNKS)
    headers = tl.where(chunks * 256 < size, chunks * 8, length)
    top = tl.load(page + headers, mask=headers < length, other=0).to(tl.int32)
    offset_width = tl.load(page + headers + 1, mask=headers + 1 < length, other=0).to(tl.int32)
    widths = tl.reshape(_read_numbers(page, length, headers + 2, tl.zeros_like(headers) + 3), (CHUNKS, 16))
    widths = tl.where(widths == 7, 8, widths)
    groups, offsets, body_length = _locate(widths, offset_width, ends, chunks, size, MEASURE)
    if MEASURE:
        tl.store(ends + chunks, body_length)
    else:
        tops = top - tl.reshape(_read_numbers(page, length, offsets, offset_width), (CHUNKS, 16))
        values, places = tops[:, :, None] - _read_numbers(page, length, groups, widths), _places(chunks)
        tl.store(symbols + places, values.to(tl.uint8), mask=places < size)


@triton.jit
def pack(table: tl.tensor, CHUNKS: tl.constexpr, MEASURE: tl.constexpr) -> None:
    page, _, symbols, size, ends, chunks = _read_row(table, CHUNKS)
    values, exists = tl.load(symbols + tl.minimum(_places(chunks), size - 1)).to(tl.int32), chunks * 256 < size
    tops = tl.max(values, 2)
    top = tl.max(tops, 1, keep_dims=True)
    widths = _bit_length(tops - tl.min(values, 2))
    widths = tl.where(widths == 7, 8, widths)
    offset_width = _bit_length(top - tl.min(tops, 1, keep_dims=True))
    plain = offset_width + tl.sum(widths, 1, keep_dims=True) > 8 * 16
    widths, offset_width, tops = (
        tl.where(plain, 8, widths),
        tl.where(plain, 0, offset_width),
        tl.where(plain, top, tops),
    )
    groups, offsets, body_length = _locate(widths, offset_width, ends, chunks, size, MEASURE)
    if MEASURE:
        tl.store(ends + chunks, body_length)
    else:  # a chunk past the end repeats one symbol, and so has no body
        tl.store(page + chunks * 8, top.to(tl.uint8), mask=exists)
        tl.store(page + chunks * 8 + 1, offset_width.to(tl.uint8), mask=exists)
        _write_numbers(page, chunks * 8 + 2, tl.where(exists, 3, 0), tl.minimum(widths, 7)[:, None, :])
        _write_numbers(page, groups, widths, (tops[:, :, None] - values) & 0xFF)
        _write_numbers(page, offsets, offset_width, (top - tops)[:, None, :])


@triton.jit
def _read_row(table: tl.tensor, CHUNKS: tl.constexpr) -> tl.tuple:
    row, program = find_row(table, 5)
    page, symbols = tl.load(row).to(tl.pointer_type(tl.uint8)), tl.load(row + 2).to(tl.pointer_type(tl.uint8))
    ends, chunks = tl.load(row + 4).to(tl.pointer_type(tl.int32)), program * CHUNKS + tl.arange(0, CHUNKS)[:, None]
    return page, tl.load(row + 1).to(tl.int32), symbols, tl.load(row + 3).to(tl.int32), ends, chunks


@triton.jit
def _places(chunks: tl.tensor) -> tl.tensor:
    return chunks[:, :, None] * 256 + tl.arange(0, 16)[None, :, None] * 16 + tl.arange(0, 16)[None, None, :]


@triton.jit
def _locate(
    widths: tl.tensor,
    offset_width: tl.tensor,
    ends: tl.tensor,
    chunks: tl.tensor,
    size: tl.tensor,
    MEASURE: tl.constexpr,
) -> tl.tuple:
    """Where each group's distances and each chunk's offsets start, and the length of each chunk's body."""
    body_length = 2 * (tl.sum(widths, 1, keep_dims=True) + offset_width)
    end = body_length if MEASURE else tl.load(ends + chunks) + (size + 255) // 256 * 8
    return end - body_length + 2 * (tl.cumsum(widths, 1) - widths), end - 2 * offset_width, body_length


@triton.jit
def _planes(starts: tl.tensor, widths: tl.tensor) -> tl.tuple:
    """The places of the sixteen bytes that sixteen numbers could take, and which of them they do."""
    slots = tl.arange(0, 16)[None, None, :]
    return starts[:, :, None] + (slots >> 3) * widths[:, :, None] + (slots & 7), (slots & 7) < widths[:, :, None]


@triton.jit
def _read_numbers(page: tl.tensor, length: tl.tensor, starts: tl.tensor, widths: tl.tensor) -> tl.tensor:
    places, kept = _planes(starts, widths)
    return _transpose_bits(tl.load(page + places, mask=kept & (places < length), other=0))


@triton.jit
def _write_numbers(page: tl.tensor, starts: tl.tensor, widths: tl.tensor, numbers: tl.tensor) -> None:
    places, kept = _planes(starts, widths)
    tl.store(page + places, _transpose_bits(numbers).to(tl.uint8), mask=kept)


@triton.jit
def _transpose_bits(values: tl.tensor) -> tl.tensor:
    shifts = (8 * tl.arange(0, 8)[None, :]).to(tl.uint64)
    eights = tl.reshape(values, (values.shape[0] * values.shape[1] * 2, 8))
    words = tl.sum(eights.to(tl.uint64) << shifts, 1, keep_dims=True)
    words = _swap(_swap(_swap(words, 7, 0x00AA00AA00AA00AA), 14, 0x0000CCCC0000CCCC), 28, 0xF0F0F0F0)
    return tl.reshape(((words >> shifts) & 0xFF).to(tl.int32), values.shape)


@triton.jit
def _swap(words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr) -> tl.tensor:
    swapped = (words ^ (words >> SHIFT)) & MASK
    return words ^ swapped ^ (swapped << SHIFT)


@triton.jit
def _bit_length(values: tl.tensor) -> tl.tensor:
    return tl.maximum((values.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126, 0)
