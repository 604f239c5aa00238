"""Lists of pages as stored values. A page holds a symbol for each of `PAGE` elements, in as few bytes as it can."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from leanadam.formats.lossless.codec import CHUNK, HEADER_BYTES, unpack
from leanadam.tensors.layout import Layout, Tile, ceil_div
from leanadam.tensors.specs import TensorSpec

PAGE = 2**18


class Pages:
    """A stretch of a list of pages. Replacing a page here replaces it there."""

    def __init__(self, pages: Pages | list[Tensor], start: int, stop: int) -> None:
        self._pages, self._range = pages, range(start, stop)

    def __len__(self) -> int:
        return len(self._range)

    def __iter__(self) -> Iterator[Tensor]:
        return (self._pages[index] for index in self._range)

    def __getitem__(self, index: int) -> Tensor:
        return self._pages[self._range[index]]

    def __setitem__(self, index: int, page: Tensor) -> None:
        self._pages[self._range[index]] = page


class PagesSpec(TensorSpec):
    """A page is a block of the layout."""

    resizes = True

    def nbytes(self, layout: Layout) -> int:
        return _most_bytes(layout.size)

    def tile_bytes(self, tile: Tile) -> int:
        return 2 * _most_bytes(tile.size)  # the new pages exist beside the old ones

    def zeros(self, layout: Layout, device: torch.device) -> Any:
        lengths = (ceil_div(size, CHUNK) * HEADER_BYTES for size in page_sizes(layout.size))
        return [torch.zeros(length, dtype=self.dtype, device=device) for length in lengths]

    def cut(self, value: Any, tile: Tile) -> Any:
        return Pages(value, *self.span(tile))

    def tensors(self, value: Any) -> Iterable[Tensor]:
        return list(value)

    def map(self, function: Callable[[Tensor], Tensor], value: Any) -> Any:
        return [function(page) for page in value]

    def assign(self, target: Any, source: Any, non_blocking: bool = False) -> None:
        """Always blocks, so that the source's pages can be freed at any time."""
        self.adopt(
            target, [new.to(old.device, copy=True).contiguous() for old, new in zip(target, source, strict=True)]
        )

    def adopt(self, target: Any, scratch: Any) -> None:
        for number, page in enumerate(scratch):
            target[number] = page

    def check(self, value: Any, layout: Layout, check_tensor: Callable[[Any, tuple[int, ...] | None], Tensor]) -> Any:
        if not isinstance(value, list | tuple) or len(value) != layout.blocks_per_row:
            raise ValueError(f"'{self.name}' is not a list of {layout.blocks_per_row} pages")
        pages = [check_tensor(page, None) for page in value]
        if any(page.ndim != 1 for page in pages):
            raise ValueError(f"a page of '{self.name}' is not a vector")
        return pages

    def for_each_element(self, value: Any, layout: Layout) -> Tensor:
        return torch.cat(list(map(unpack, value, page_sizes(layout.size))))


def page_sizes(size: int) -> list[int]:
    """In elements."""
    return [min(PAGE, size - start) for start in range(0, size, PAGE)]


def _most_bytes(size: int) -> int:
    return ceil_div(size, CHUNK) * (HEADER_BYTES + CHUNK)
