"""Runs code on the simulated accelerator for its time alone, at any size.

Large tensors, on the host too, get addresses and never any memory: an operation on one is charged to the clock by the
bytes that it reads and writes, and is not carried out. leanadam's kernels are charged in the same way. Small tensors
keep true values, since norms and factors steer the code.
"""

import contextlib
import os
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from leanadam.backends import Backends
from support.simulated.accelerator import METER, DeviceTensor, is_pinned
from support.simulated.clock import Clock, Rates
from support.simulated.streams import TIMELINE, Stream

aten = torch.ops.aten

_LARGE = 2**15  # elements
_ALLOCATIONS = (aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided)


class _Block:
    """Device memory that is counted, and never touched."""

    def __init__(self, size):
        self._meter, self._size = METER, size
        METER.allocated += size

    def __del__(self):
        self._meter.allocated -= self._size


class Timing(TorchDispatchMode):
    def __init__(self, rates):
        super().__init__()
        self.clock = Clock(rates)

    def queue(self, kind, nbytes=0, seconds=0.0):
        stream = TIMELINE.current
        self.clock.queue(stream, stream.after, kind, nbytes, seconds)
        stream.done = stream.queued = stream.queued + 1  # there is nothing to run, should anyone wait later

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind not in (DeviceTensor, torch.Tensor) for kind in types):
            return NotImplemented  # such as a stand-in for a gradient, whose own operations then come here
        if op.is_view and type(first := args[0]) is not DeviceTensor:
            return op(*args, **kwargs)
        if op.is_view and op is not aten.to.dtype_layout:
            return _on_device(op(first.values, *args[1:], **kwargs), first.block)
        if op is aten.copy_.default:
            return self._copy(*args, **kwargs)
        if op is aten._to_copy.default:
            target = torch.empty_like(_values(args[0]), dtype=kwargs.get("dtype"))
            is_for_device = (kwargs.get("device") or args[0].device).type == "npu"
            return self._copy(_on_device(target) if is_for_device else target, args[0], kwargs.get("non_blocking"))
        return self._compute(op, args, kwargs)

    def _copy(self, target, source, non_blocking=False):
        if target.numel() < _LARGE:
            _values(target).copy_(_values(source))
        to_device, from_device = (type(each) is DeviceTensor for each in (target, source))
        if to_device == from_device:
            self._charge(to_device, target.nbytes + source.nbytes)
            return target
        self.queue("upload" if to_device else "download", target.nbytes)
        is_staged = to_device and source.numel() < _LARGE  # by the driver, at once
        if not (non_blocking and (is_staged or is_pinned(source if to_device else target))):
            TIMELINE.current.synchronize()
        return target

    def _compute(self, op, args, kwargs):
        inputs = _tensors((args, kwargs))
        device = kwargs.get("device")
        on_device = device.type == "npu" if device else any(type(each) is DeviceTensor for each in inputs)
        if device and device.type == "npu":
            kwargs = kwargs | {"device": torch.device("cpu")}
        own_args, own_kwargs = tree_map_only(DeviceTensor, _values, (args, kwargs))
        if op is aten.zeros.default and torch.Size(args[0]).numel() >= _LARGE:
            result = aten.empty.memory_format(*own_args, **own_kwargs)
        elif op.overloadpacket in _ALLOCATIONS or all(each.numel() < _LARGE for each in inputs):
            result = op(*own_args, **own_kwargs)
        elif not op._schema.is_mutable:
            meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (own_args, own_kwargs))
            result = tree_map_only(torch.Tensor, _blank, op(*meta_args, **meta_kwargs))
        else:
            result = None
        if op._schema.is_mutable:
            result = kwargs.get("out", args[0]) if op._schema.returns else None
        if op.overloadpacket not in _ALLOCATIONS:
            self._charge(on_device, sum(each.nbytes for each in inputs + _tensors(result)))
        if on_device and op is aten._local_scalar_dense.default:
            TIMELINE.current.synchronize()
        return _on_device(result) if on_device and not op._schema.is_mutable else result

    def _charge(self, on_device, nbytes):
        if on_device:
            self.queue("compute", nbytes)
        else:
            self.clock.work_on_host(nbytes)


class _Kernels:
    """A backend that takes the time of one pass over its tensors, on the host or the device."""

    name = "timed"
    takes_batches, takes_device_scalars = True, False

    def __init__(self, timing):
        self._charge = timing._charge

    def most_elements(self, coding, device):
        return None

    def prepare(self, rule, works):
        return self._launch

    def _launch(self, works, scalars):
        written = sum(each.nbytes for work in works for each in (work.weights, *work.state.all_tensors()))
        self._charge(not works[0].weights.is_cpu, 2 * written + sum(work.grad.nbytes for work in works))

    def sum_squares(self, tensors, finite_only):
        self._charge(not tensors[0].is_cpu, sum(each.nbytes for each in tensors))
        sums = torch.ones(len(tensors), 2)
        return sums if tensors[0].is_cpu else _on_device(sums)


@contextlib.contextmanager
def timed(rates=None):
    """Gives a `Timing`. The tensors that are made within it are of no use afterwards."""
    TIMELINE.synchronize()
    timing = Timing(rates or Rates())
    kernels = _Kernels(timing)
    with (
        mock.patch.multiple(TIMELINE, current=Stream(), finish=timing.clock.wait),
        mock.patch.multiple(Backends, choose=lambda *_: kernels, for_sums=lambda *_: kernels),
        mock.patch.multiple(METER, is_ascend=False, limit=2**40),
        mock.patch.dict(os.environ, LEANADAM_HOST_MEMORY_CHECK="off"),
        timing,
    ):
        yield timing


def _values(tensor):
    return tensor.values if type(tensor) is DeviceTensor else tensor


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _on_device(result, block=None):
    if isinstance(result, torch.Tensor):
        return DeviceTensor(result, block or _Block(result.nbytes))
    return type(result)(_on_device(each, block) for each in result) if isinstance(result, list | tuple) else result


def _blank(outline):
    tensor = torch.empty(outline.shape, dtype=outline.dtype)
    return tensor.zero_() if tensor.numel() < _LARGE else tensor
