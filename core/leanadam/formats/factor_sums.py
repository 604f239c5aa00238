"""Sums of squares over rows, columns and matrices, which factors are made of.

They are fp32, and taken in one order, which every backend keeps. So threads, tiles and devices change no bit.

- A matrix is cut into patches of 8 rows by 256 columns. Within a patch, neighbours are added in pairs, and so on up.
- A row adds its patches in order. A column adds those of each band of 256 rows in order, and then the bands.
- A total adds the columns' sums in order into 256 lanes, and those in pairs.

One wild element would stall its row and its column for thousands of steps. So a square that is not finite counts as
zero, and an outlier, as `outliers.py` defines it within a patch, counts as the patch's greatest ordinary square.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from leanadam.formats.outliers import GREATEST_LEAP, outlier_cap
from leanadam.tensors.layout import Layout, ceil_div

PATCH_ROWS, PATCH_COLUMNS, BAND = 8, 256, 256
GREATEST_SQUARE = 2.0**80
"""Greater ones count as this, so that no sum overflows."""
MOST_PARTS = 2**22
"""A kernel adds up its partial sums once it has this many. It may finish a tensor first."""


def part_counts(layout: Layout) -> tuple[int, int]:
    """The partial sums of each row's sum, and of each column's."""
    return ceil_div(layout.columns, PATCH_COLUMNS), ceil_div(layout.height, BAND)


def factor_sums(squares: Callable[[int, int], Tensor], layout: Layout, sums: Sequence[Tensor], limit: int) -> None:
    """Adds into flat zeros for the rows, the columns and the totals. `squares` gives a range of elements.

    It takes `limit` elements at a time, or the rows of one patch if those are more.
    """
    if not layout.size:
        return
    height, width = layout.height, layout.columns
    at_once = max(1 << (limit // width).bit_length() >> 1, PATCH_ROWS)
    rows, columns = sums[0].view(-1, height), sums[1].view(-1, width)
    for matrix in range(len(rows)):
        for start in range(0, height, at_once):
            stop, base = min(start + at_once, height), matrix * height
            patches = _patches(squares((base + start) * width, (base + stop) * width).view(-1, width))
            rows[matrix, start:stop] += _in_order(_in_pairs(patches, 3).unbind(2)).view(-1)[: stop - start]
            parts = _in_pairs(patches, 1).flatten(1)[:, :width]
            if at_once > BAND:
                parts = _padded(parts, BAND // PATCH_ROWS, 1).view(-1, BAND // PATCH_ROWS, width).transpose(0, 1)
            if start % BAND == 0:
                bands = torch.zeros_like(parts[0])
            bands = _in_order([bands, *parts])
            if stop % BAND == 0 or stop == height:
                columns[matrix] = _in_order([columns[matrix], *bands.view(-1, width)])
    lanes = _in_order(_padded(columns, 1, PATCH_COLUMNS).view(len(rows), -1, PATCH_COLUMNS).unbind(1))
    sums[2].add_(_in_pairs(lanes, 1))


def _patches(squares: Tensor) -> Tensor:
    """As they count, in the shape (patches down, rows, patches across, columns)."""
    squares = _padded(squares.nan_to_num(0, 0, 0).clamp_(0, GREATEST_SQUARE), PATCH_ROWS, PATCH_COLUMNS)
    patches = squares.view(len(squares) // PATCH_ROWS, PATCH_ROWS, -1, PATCH_COLUMNS)
    flat = patches.transpose(1, 2).reshape(-1, PATCH_ROWS * PATCH_COLUMNS)
    cap = outlier_cap(flat, torch.zeros_like(flat[:, :1])).view(len(patches), 1, -1, 1)
    return torch.where(patches > cap, cap * (1 / GREATEST_LEAP), patches)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """With zeros, to multiples of these sizes."""
    return pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))


def _in_pairs(values: Tensor, dim: int) -> Tensor:
    while values.shape[dim] > 1:
        values = torch.add(*values.unflatten(dim, (-1, 2)).unbind(dim + 1))
    return values.squeeze(dim)


def _in_order(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)
