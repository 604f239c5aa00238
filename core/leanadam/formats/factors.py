"""The factors of a `Factored` buffer's second moment: its sums over each row, over each column and over the matrix.

The moment is `row / total * column` (Shazeer and Stern, 2018). Factors are fp32 in every format. Each has the
parameter's shape, with a size of 1 in the dimensions that it is a sum over, so that they broadcast.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from leanadam.formats.codecs import rough_root
from leanadam.tensors.floats import exact_sqrt, to_bits
from leanadam.tensors.layout import Layout, Tile, Window
from leanadam.tensors.shifts import fast_shifts
from leanadam.tensors.specs import TensorSpec

LEAST_TOTAL = torch.finfo(torch.float32).tiny

# The factors of a smaller matrix would take about as much as a whole second moment in 4 bits.
_FEWEST_ROWS, _FEWEST_COLUMNS = 16, 64


@dataclass(frozen=True)
class FactorSpec(TensorSpec):
    """Every tile shares it, so it is never cut."""

    one_for_all_rows: bool = False
    one_for_all_columns: bool = False

    is_shared = True

    def summed_dims(self, layout: Layout) -> tuple[int, ...]:
        last = range(layout.row_dims, len(layout.shape))
        return (layout.row_dims - 1,) * self.one_for_all_rows + tuple(last) * self.one_for_all_columns

    def shape(self, layout: Layout) -> tuple[int, ...]:
        summed = self.summed_dims(layout)
        return tuple(1 if dim in summed else size for dim, size in enumerate(layout.shape))

    def span(self, tile: Tile) -> tuple[int, int]:
        return 0, 0

    def cut(self, value: Any, tile: Tile) -> Any:
        return value

    def part(self, layout: Layout, box: tuple[slice, ...]) -> tuple[slice, ...]:
        summed = self.summed_dims(layout)
        return tuple(slice(None) if dim in summed else each for dim, each in enumerate(box))

    def spread(self) -> TensorSpec:
        return self


ROWS = FactorSpec("exp_avg_sq_rows", torch.float32, moments=("exp_avg_sq",), one_for_all_columns=True)
COLUMNS = FactorSpec("exp_avg_sq_columns", torch.float32, moments=("exp_avg_sq",), one_for_all_rows=True)
TOTALS = FactorSpec("exp_avg_sq_total", torch.float32, 1, ("exp_avg_sq",), False, True, True)
FACTORS = ROWS, COLUMNS, TOTALS


def row_dims_of(shape: tuple[int, ...]) -> int | None:
    """How many of its first dimensions number a tensor's rows, or `None` if it is not worth factoring.

    A tensor that ends in large matrices is a stack of them, as of experts. A convolution has a row for each output.
    """
    for row_dims in (len(shape) - 1, 1) if len(shape) > 1 else ():
        layout = Layout(shape, 1, True, row_dims)
        if layout.height >= _FEWEST_ROWS and layout.columns >= _FEWEST_COLUMNS:
            return row_dims
    return None


def column_factors(factors: Mapping[str, Tensor], window: Window, tile: Layout) -> Tensor:
    """Of each of a tile's elements."""
    columns = factors[COLUMNS.name].reshape(-1, window.whole.columns)[:, window.column :][:, : tile.columns]
    return _for_each_row(columns, window, tile).view(-1)


def second_moment(factors: Mapping[str, Tensor], window: Window, tile: Layout) -> Tensor:
    """Of each of a tile's elements. Given the factors' roots, it gives its root."""
    rows, totals = factors[ROWS.name].reshape(-1)[window.row :][: tile.rows], factors[TOTALS.name].reshape(-1)
    shares = rows / _for_each_row(totals.clamp(min=LEAST_TOTAL), window, tile)
    return (shares[:, None] * column_factors(factors, window, tile).view(tile.rows, -1)).view(-1)


def roots_of(factors: Tensor) -> Tensor:
    """What spares a step a root and a division for each element: the roots, and the inverses of the rough roots."""
    with fast_shifts(factors.device):
        return torch.cat([exact_sqrt(factors), rough_root(to_bits(factors)).reciprocal_()]).view(2, -1)


def _for_each_row(of_matrices: Tensor, window: Window, tile: Layout) -> Tensor:
    height, stop = window.whole.height, window.row + tile.rows
    bounds = [window.row, *range(window.row - window.row % height + height, stop, height), stop]
    each = of_matrices.shape[1:]
    return torch.cat([of_matrices[start // height].expand(end - start, *each) for start, end in pairwise(bounds)])
