"""Sums of squares over whole logical tensors, with bounded scratch, wherever their parts are."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.backends import Backend, Backends
from leanadam.sharding import all_reduce, local, sum_over_shards
from leanadam.stored import TILE
from leanadam.strided import read_range
from leanadam.subclasses import is_subclass, plain


def gradient_norm(params: Sequence[Tensor], grads: Sequence[Tensor], backends: Backends, process_group: Any) -> float:
    """The 2-norm of all gradients together. Under `process_group`, each rank has its own parameters."""
    total = _sum_squares(params, grads, backends, finite_only=False)[:, 0].sum()
    if process_group is not None:
        total = all_reduce(total, process_group, _device_of(process_group))
    return math.sqrt(total)


def root_mean_squares(params: Sequence[Tensor], backends: Backends) -> list[float]:
    """Of each parameter's finite weights."""
    squares, counts = _sum_squares(params, params, backends, finite_only=True).unbind(1)
    return [math.sqrt(mean) for mean in (squares / counts.clamp(min=1)).tolist()]


def _device_of(process_group: Any) -> torch.device:
    if torch.distributed.get_backend(process_group) == "gloo":
        return torch.device("cpu")
    return torch.accelerator.current_accelerator() or torch.device("cpu")


def _sum_squares(params: Sequence[Tensor], tensors: Sequence[Tensor], backends: Backends, finite_only: bool) -> Tensor:
    sums = torch.zeros(len(params), 2, dtype=torch.float64, device="cpu")
    batches: dict[Backend, dict[int, Tensor]] = defaultdict(dict)
    for row, (param, whole) in enumerate(zip(params, tensors, strict=True)):
        tensor = local(whole, like=param)
        backend = backends.best_for(tensor.device, tensor.dtype)
        if tensor.is_contiguous() and not is_subclass(tensor):
            batches[backend][row] = tensor
            continue
        tensor = plain(tensor)
        for start in range(0, tensor.numel(), 4 * TILE):
            part = read_range(tensor, start, min(start + 4 * TILE, tensor.numel()))
            sums[row] += backend.sum_squares([part], finite_only)[0]
    for backend, batch in batches.items():
        sums[list(batch)] = backend.sum_squares(list(batch.values()), finite_only)
    return sum_over_shards(sums, params)
