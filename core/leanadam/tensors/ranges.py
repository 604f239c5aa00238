"""Ranges of a tensor's elements in row-major order, whatever its strides, without copying the rest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def read_range(tensor: Tensor, start: int, stop: int) -> Tensor:
    """A flat view if the tensor is contiguous, else a copy."""
    if tensor.is_contiguous():
        return tensor.view(-1) if stop - start == tensor.numel() else tensor.view(-1)[start:stop]
    flat = torch.empty(stop - start, dtype=tensor.dtype, device=tensor.device)
    copy_from_range(flat, tensor, start)
    return flat


def joined(parts: Sequence[Tensor]) -> Tensor:
    """End to end. A single part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def copy_from_range(flat: Tensor, tensor: Tensor, start: int, non_blocking: bool = False) -> None:
    for part, view in _pair(flat, tensor, start):
        part.copy_(view, non_blocking)


def copy_to_range(tensor: Tensor, start: int, flat: Tensor, non_blocking: bool = False) -> None:
    for part, view in _pair(flat, tensor, start):
        view.copy_(part, non_blocking)


def _pair(flat: Tensor, tensor: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
    position = 0
    for view in _views(tensor, start, start + flat.numel()):
        yield flat[position : position + view.numel()].view(view.shape), view
        position += view.numel()


def _views(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """The range as a ragged head, whole rows and a ragged tail."""
    if start >= stop:
        return
    if tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    row = math.prod(tensor.shape[1:])
    (first, head), (last, tail) = divmod(start, row), divmod(stop, row)
    if first == last:
        yield from _views(tensor[first], head, tail)
        return
    if head:
        yield from _views(tensor[first], head, row)
        first += 1
    if first < last:
        yield tensor[first:last]
    if tail:
        yield from _views(tensor[last], 0, tail)
