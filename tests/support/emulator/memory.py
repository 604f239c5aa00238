"""The memory that a kernel may touch: the living tensors whose address somebody has asked for."""

import weakref

import numpy as np
import torch

_data_ptr = torch._C.TensorBase.data_ptr


class Memory:
    def __init__(self):
        self._spans = weakref.WeakKeyDictionary()

    def address_of(self, tensor):
        """A view admits only its own part of the storage, so running over the end of a tile is a fault too."""
        address = _data_ptr(tensor)
        if address and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            self._spans.setdefault(tensor.untyped_storage(), set()).add(
                (address, address + (last + 1) * tensor.itemsize)
            )
        return address

    def snapshot(self):
        """The spans as machine.h wants them, and their storages, which a queued launch must keep alive."""
        living = list(self._spans.items())
        spans = np.array(sorted(span for _, spans in living for span in spans), np.uint64).reshape(-1, 2)
        spans[:, 1] = np.maximum.accumulate(spans[:, 1])
        return spans, [storage for storage, _ in living]
