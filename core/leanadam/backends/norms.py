"""Sums of squares over whole logical tensors, with bounded scratch, wherever their parts are."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.backends import Backend, Backends
from leanadam.tensors.layout import TILE
from leanadam.tensors.ranges import read_range
from leanadam.tensors.shards import all_reduce, local, sum_over_shards
from leanadam.tensors.subclasses import is_lazy, is_subclass, plain


def total_norm(sums: Tensor, params: Sequence[Tensor], process_group: Any) -> float:
    """The 2-norm of all that `local_sums` are of. Under `process_group`, each rank has its own parameters."""
    total = sum_over_shards(sums, params).cpu().double()[:, 0].sum()
    if process_group is not None:
        total = all_reduce(total, process_group, device_of(process_group))
    return math.sqrt(total)


def root_mean_squares(params: Sequence[Tensor], backends: Backends) -> Tensor:
    """Of each parameter's finite weights."""
    squares, counts = sum_over_shards(local_sums(params, params, backends, finite_only=True), params).unbind(1)
    return (squares / counts.clamp(min=1)).sqrt()


def device_of(process_group: Any) -> torch.device:
    if torch.distributed.get_backend(process_group) == "gloo":
        return torch.device("cpu")
    return torch.accelerator.current_accelerator() or torch.device("cpu")


def local_sums(params: Sequence[Tensor], tensors: Sequence[Tensor], backends: Backends, finite_only: bool) -> Tensor:
    """Over this rank's shards. If one call to a backend gives them all, they stay on its device, with no wait."""
    sums = torch.zeros(len(params), 2, dtype=torch.float64, device="cpu")
    batches: dict[tuple[Backend, torch.device], dict[int, Tensor]] = defaultdict(dict)
    for row, (param, whole) in enumerate(zip(params, tensors, strict=True)):
        tensor = local(whole, like=param)
        backend = backends.for_sums(tensor.device, tensor.dtype)
        if not tensor.is_contiguous() and not is_subclass(tensor):  # the order doesn't matter, as for channels_last
            tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        if tensor.is_contiguous() and not (is_subclass(tensor) or is_lazy(tensor)):
            batches[backend, tensor.device][row] = tensor
            continue
        tensor = plain(tensor)
        starts = range(0, tensor.numel(), 4 * TILE)
        parts = (read_range(tensor, start, min(start + 4 * TILE, tensor.numel())) for start in starts)
        if partial_sums := [backend.sum_squares([part], finite_only) for part in parts]:
            sums[row] = torch.cat(partial_sums).cpu().double().sum(0)
    for (backend, _), batch in batches.items():
        found = backend.sum_squares(list(batch.values()), finite_only)
        if len(batch) == len(params):
            return found
        sums[list(batch)] = found.cpu().double()
    return sums
