"""Keeps the gradients of one backward pass out of the memory that training needs, until its step."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import torch
from torch import Tensor

from leanadam.placement.host_memory import available_bytes
from leanadam.tensors.subclasses import plain

_CHUNK = 2**22


class Parking:
    """An accelerator's gradients go to host memory, and the CPU's to a temporary file."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    @staticmethod
    def has_room_for(shards: Sequence[Tensor]) -> bool:
        """With as much again to spare, for every process on this machine."""
        times = 2 * int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        on_cpu, elsewhere = (sum(each.nbytes for each in shards if each.is_cpu is is_cpu) for is_cpu in (True, False))
        if on_cpu and times * on_cpu > shutil.disk_usage(tempfile.gettempdir()).free:
            return False
        return times * elsewhere <= (available_bytes() or 0)

    def park(self, grad: Tensor) -> Callable[[], Tensor]:
        """Returns what brings it back."""
        grad, shape, dtype, device = plain(grad).contiguous(), grad.shape, grad.dtype, grad.device
        if not grad.is_cpu:
            parked = grad.cpu()
            return lambda: parked.to(device)
        file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        start = file.seek(0, os.SEEK_END)
        for part, buffer, over_buffer in _chunks(grad):
            over_buffer.copy_(part)
            file.write(buffer)

        def fetch() -> Tensor:
            values = torch.empty(shape, dtype=dtype, device=device)
            file.seek(start)
            for part, buffer, over_buffer in _chunks(values):
                file.readinto(buffer)  # type: ignore[attr-defined]
                part.copy_(over_buffer)
            return values

        return fetch

    def __del__(self) -> None:
        if self._file:
            self._file.close()


def _chunks(tensor: Tensor) -> Iterator[tuple[Tensor, bytearray, Tensor]]:
    """Parts of its bytes, each with a buffer of its size and a tensor over that: a file takes no tensors."""
    for part in tensor.view(-1).view(torch.uint8).split(_CHUNK) if tensor.numel() else ():
        buffer = bytearray(len(part))
        yield part, buffer, torch.frombuffer(buffer, dtype=torch.uint8)
