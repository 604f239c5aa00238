"""Host memory that is taken for many tensors at once, and handed out one tensor at a time."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from leanadam.placement.device import Device
from leanadam.placement.host_memory import pinned, require_host_memory
from leanadam.tensors.layout import Layout
from leanadam.tensors.specs import TensorSpec


class Pool:
    """Its pieces are zeroed, and each has a storage of its own.

    `torch.save` writes a view's whole storage, and refuses two dtypes on one.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, list[Tensor]] = defaultdict(list)
        self._handed_out: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def fill(self, pieces: Sequence[Tensor]) -> None:
        self._waiting.clear()
        for piece in reversed(pieces):
            self._waiting[len(piece)].append(piece)

    def take(self, spec: TensorSpec, layout: Layout) -> Tensor:
        # Not a view, so that a user's views of it keep it alive.
        tensor = self._waiting[spec.nbytes(layout)].pop().view(spec.dtype).view(spec.shape(layout)).data
        self._handed_out[tensor.data_ptr()] = tensor.untyped_storage()  # which outlives any one alias
        return tensor

    def owns(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() in self._handed_out


class ReusedPool(Pool):
    """Pinned memory that comes back once no tensor uses it, since pinning takes several times as long as a copy."""

    def __init__(self) -> None:
        super().__init__()
        self._spare: list[Tensor] = []

    def spare_bytes(self) -> int:
        return sum(map(len, self._spare))

    def reserve(self, sizes: Sequence[int], device: Device) -> None:
        self._waiting.clear()
        wanted, pieces, rest = Counter(sizes), list[Tensor](), list[Tensor]()
        while self._spare:
            piece = self._spare.pop()
            wanted[len(piece)] -= 1
            (pieces if wanted[len(piece)] >= 0 else rest).append(piece)
        if missing := list(wanted.elements()):
            rest.clear()  # they were for state of other shapes
        self._spare += rest
        require_host_memory(sum(missing))
        self.fill([self._lent(piece) for piece in [*map(Tensor.zero_, pieces), *pinned(missing, device)]])

    def _lent(self, piece: Tensor) -> Tensor:
        storage = piece.untyped_storage()[: len(piece)]
        weakref.finalize(storage, self._spare.append, piece)
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
