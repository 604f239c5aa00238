"""Lets fairscale's FSDP, which takes CUDA for granted, run on the CPU over gloo. Only the device is stood in for."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import fully_sharded_data_parallel as fairscale

_STREAM = mock.Mock(spec=["wait_stream", "synchronize"])


@contextlib.contextmanager
def fairscale_on_cpu():
    wrapper = fairscale.FullyShardedDataParallel
    reset = wrapper._reset_lazy_init

    class Streams(dict):
        def __missing__(self, name):
            return _STREAM  # and stays empty, which is how fairscale knows to set up the rest

    def reset_with_streams(self):
        reset(self)
        self._streams = Streams()

    def reduce_scatter(output, whole, group):
        dist.reduce_scatter_tensor(output, whole.flatten(), group=group)

    stand_ins = [
        (torch.cuda, "current_stream", lambda: _STREAM),
        (torch.cuda, "stream", lambda stream: contextlib.nullcontext()),
        (torch.cuda, "synchronize", lambda: None),
        (torch.Tensor, "record_stream", lambda tensor, stream: None),
        # Each of these makes a copy where there is a GPU, and fairscale counts on that.
        *((torch.Tensor, name, lambda tensor: tensor.clone()) for name in ("pin_memory", "cuda", "cpu")),
        (dist, "_reduce_scatter_base", reduce_scatter),
        (fairscale, "_get_default_cuda_device", lambda module: torch.device("cpu")),
        (wrapper, "_reset_lazy_init", reset_with_streams),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield
