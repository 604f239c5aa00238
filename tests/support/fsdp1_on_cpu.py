"""Lets the trainers run FSDP1 on a CPU. Its offloading counts on a move to the host making a copy."""

import contextlib
import functools
from unittest import mock

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, _optim_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle


@contextlib.contextmanager
def fsdp1_on_cpu():
    build, move = FullyShardedDataParallel.__init__, FlatParamHandle.flat_param_to
    unflatten = _optim_utils._unflatten_orig_param_states

    @functools.wraps(build)
    def on_the_cpu(self, *arguments, **keywords):
        build(self, *arguments, **keywords | {"device_id": torch.device("cpu")})

    with (
        mock.patch.object(FullyShardedDataParallel, "__init__", on_the_cpu),
        mock.patch.object(FlatParamHandle, "flat_param_to", functools.partialmethod(move, copy=True)),
        mock.patch.object(_optim_utils, "_unflatten_orig_param_states", lambda *given: unflatten(*given[:-1], False)),
    ):
        yield
