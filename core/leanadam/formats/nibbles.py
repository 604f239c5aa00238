"""Codes of 4 bits, two to a byte."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from leanadam.tensors.layout import Layout, Tile, ceil_div
from leanadam.tensors.specs import TensorSpec


@dataclass(frozen=True)
class NibblesSpec(TensorSpec):
    """An even column has a byte's lower half. Each row starts a byte, so that rows can be sharded."""

    elements_in_entry = 2

    def shape(self, layout: Layout) -> tuple[int, ...]:
        return *layout.shape[: layout.row_dims], ceil_div(layout.columns, 2)

    def span(self, tile: Tile) -> tuple[int, int]:
        row, column = divmod(tile.start, tile.row_length)
        start = row * ceil_div(tile.row_length, 2) + column // 2
        return start, start + tile.size // tile.columns * ceil_div(tile.columns, 2)

    def part(self, layout: Layout, box: tuple[slice, ...]) -> tuple[slice, ...]:
        return layout.part(box, 2)

    def for_each_element(self, value: Any, layout: Layout) -> Tensor:
        pairs = value.view(layout.rows, -1, 1).int()
        codes = torch.cat([pairs & 0xF, pairs // 16], dim=2).flatten(1)
        return codes[:, : layout.columns].reshape(-1, 1).to(torch.uint8)

    def packed(self, entries: Tensor, layout: Layout) -> Tensor:
        low, high = pad(entries.view(layout.rows, -1).int(), (0, layout.columns % 2)).view(-1, 2).unbind(1)
        return (low | (high << 4)).to(torch.uint8)
