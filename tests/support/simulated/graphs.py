"""CUDA graphs for the simulated device. They are stricter than real ones, which keep their temporary memory."""

import contextlib
import gc
import weakref
from unittest import mock

import torch

from support.simulated import accelerator
from support.simulated.streams import TIMELINE, Stream


class CaptureError(RuntimeError):
    pass


class Graph:
    def __init__(self, has_pool=False):
        """With a pool it keeps the device memory that is allocated during the capture, as a real one does."""
        self._operations, self._buffers, self._pool = [], [], [] if has_pool else None

    def replay(self):
        if any(buffer() is None for buffer in self._buffers):
            raise CaptureError("the graph uses a temporary buffer, which has been freed")
        for kind, run in self._operations:
            TIMELINE.current.submit(kind, run)

    @contextlib.contextmanager
    def capture(self):
        """Work is recorded and not run, and the host can't wait."""
        allocate, copy = accelerator.Block.__init__, accelerator._copy

        def record(stream, kind, run):
            if kind != "poison":
                self._operations.append((kind, run))

        def allocate_and_watch(block, values):
            allocate(block, values)
            self._buffers.append(weakref.ref(block))
            if self._pool is not None:
                self._pool.append(block)

        def copy_and_watch(target, source, non_blocking=False):
            for tensor in (target, source):
                if isinstance(tensor, accelerator.DeviceTensor):
                    self._buffers.append(weakref.ref(tensor.block))
                elif accelerator.is_pinned(tensor):
                    self._buffers.append(weakref.ref(tensor))
                else:
                    raise CaptureError("a graph can't copy to or from host memory that isn't pinned")
            return copy(target, source, non_blocking)

        TIMELINE.synchronize()
        with (
            mock.patch.object(Stream, "submit", record),
            mock.patch.object(TIMELINE, "finish", side_effect=CaptureError("the host waits for the device")),
            mock.patch.object(accelerator.Block, "__init__", allocate_and_watch),
            mock.patch.object(accelerator, "_copy", copy_and_watch),
            mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True),
        ):
            yield
        gc.collect(1)
