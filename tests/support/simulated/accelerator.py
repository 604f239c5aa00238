"""A simulated accelerator with the device type "npu". Importing this registers it, for the rest of the process.

Tensors keep their values in host memory that nothing else can reach. Every operation is queued on the current stream.
Device memory has a limit and counters, and is poisoned when it is allocated and when it is freed, at the point in its
own stream where a caching allocator could have given it to someone else. Operations that Ascend lacks raise.
A cast to a narrower integer saturates, since Ascend doesn't promise that it wraps.
"""

import contextlib
import dataclasses
import functools
import types
import weakref

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from support.simulated.operators import refuse_unchecked
from support.simulated.streams import TIMELINE, Stream, on_stream

aten = torch.ops.aten
_host_empty = torch.empty


@dataclasses.dataclass
class Meter:
    limit: int = 2**33
    allocated: int = 0
    peak: int = 0
    failures: int = 0
    uploaded: int = 0
    downloaded: int = 0
    can_pin: bool = True
    largest_registration: int = 2**35
    is_ascend: bool = True
    is_strict: bool = False
    """Whether to refuse every operator but those in operators.py. Models and other libraries need more."""
    pinned: dict = dataclasses.field(default_factory=dict)
    """Sizes by address."""


METER = Meter()


class Block:
    """An allocation. Tensors keep it alive, and queued work doesn't."""

    def __init__(self, values):
        size, self.raw = (
            values.untyped_storage().nbytes(),
            _host_empty(0, dtype=torch.uint8).set_(values.untyped_storage()),
        )
        if METER.allocated + size > METER.limit:
            METER.failures += 1
            raise torch.OutOfMemoryError("the simulated device is out of memory")
        METER.allocated += size
        METER.peak = max(METER.peak, METER.allocated)
        self.size, self.stream = size, TIMELINE.current
        self.raw.fill_(0xFF)
        self._poison()

    def _poison(self):
        self.stream.submit("poison", lambda raw=self.raw: raw.fill_(0xFF))

    def __del__(self):
        if METER is not None and hasattr(self, "stream"):
            METER.allocated -= self.size
            self._poison()


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, block=None):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = cls._make_wrapper_subclass(cls, values.shape, device="npu:0", **layout)
        if METER.is_ascend and values.dtype in (torch.float64, torch.float8_e4m3fn, torch.float8_e5m2):
            raise RuntimeError(f"Ascend has no {values.dtype}")
        tensor.values, tensor.block = values, block or Block(values)
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.cpu()})"

    def data_ptr(self):
        return self.values.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        return self.clone()

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if not all(issubclass(cls, each) for each in types):  # a subclass that wraps this device's tensors goes first
            return NotImplemented
        kwargs = dict(kwargs or {})
        if _is_composite(op):  # which comes whole from within another subclass's dispatch
            return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if op is aten.copy_.default:
            return _copy(*args, **kwargs)
        if op is aten._to_copy.default:
            non_blocking, device = kwargs.pop("non_blocking", False), kwargs.pop("device", None) or args[0].device
            target = torch.empty_like(args[0].values, dtype=kwargs.get("dtype"))
            return _copy(target if device.type == "cpu" else DeviceTensor(target), args[0], non_blocking)
        if METER.is_ascend:
            _refuse_what_ascend_lacks(op, args)
        if op.is_view or op is aten._unsafe_view.default:
            return _map(torch.Tensor, lambda view: DeviceTensor(view, args[0].block), op(*_values(args), **kwargs))
        if METER.is_strict:
            refuse_unchecked(op, _values(args), kwargs)
        if "device" in kwargs:
            if kwargs["device"] is not None and kwargs["device"].type != "npu":
                return op(*_values(args), **kwargs)  # a factory that only takes the shape
            kwargs["device"] = torch.device("cpu")
        return _compute(op, args, kwargs)


@functools.cache
def _is_composite(op):
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def _map(kind, function, tree):
    """torch's pytrees would take most of an operation's time."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: _map(kind, function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_map(kind, function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return tree


def _leaves(tree):
    """Its tensors."""
    found = []
    _map(torch.Tensor, found.append, tree)
    return found


def _values(tree):
    return _map(DeviceTensor, lambda tensor: tensor.values, tree)


def _compute(op, args, kwargs):
    if any(type(each) is torch.Tensor and each.dim() for each in _leaves((args, kwargs))):
        raise RuntimeError(f"{op} got tensors on two devices")
    host_args, host_kwargs = _values((args, kwargs))

    def run():
        return op(*host_args, **host_kwargs)

    if op.namespace == "c10d":
        TIMELINE.current.synchronize()
        return run()
    if op in _BLOCKING:
        TIMELINE.current.synchronize()
    if op._schema.is_mutable:
        TIMELINE.current.submit("compute", run)
        return kwargs.get("out", args[0]) if op._schema.returns else None
    # Run now, perhaps on stale values, to learn the results' shapes, and again in turn for their values.
    early = run()
    results = _map(torch.Tensor, DeviceTensor, early)
    if _leaves(early):
        TIMELINE.current.submit("compute", lambda: list(map(torch.Tensor.copy_, _leaves(early), _leaves(run()))))
    return results


_BLOCKING = {
    aten._local_scalar_dense.default,
    aten.equal.default,
    aten.index.Tensor,
    aten.masked_select.default,
    aten.nonzero.default,
}
_MISSING = {aten.frexp, aten.ldexp, aten.copysign, aten.record_stream}
_SHIFTS = {aten.__lshift__, aten.__rshift__, aten.bitwise_left_shift, aten.bitwise_right_shift}


def _refuse_what_ascend_lacks(op, args):
    kind = op.overloadpacket
    gathers_bytes = (
        kind in (aten.index, aten.gather, aten.index_select, aten.masked_select) and args[0].dtype == torch.uint8
    )
    if kind in _MISSING or gathers_bytes or kind in _SHIFTS:
        raise RuntimeError(f"Ascend lacks {op} for these arguments")


def is_pinned(tensor):
    """All of it, within one registration."""
    return any(0 <= tensor.data_ptr() - start <= size - tensor.nbytes for start, size in METER.pinned.items())


def _copy(target, source, non_blocking=False):
    kind, blocks = "compute", False
    if not isinstance(target, DeviceTensor):
        kind, blocks = "download", not (non_blocking and is_pinned(target))
        METER.downloaded += target.nbytes
    elif not isinstance(source, DeviceTensor):
        kind, blocks = "upload", not non_blocking
        METER.uploaded += source.nbytes
        source = source if is_pinned(source) else source.clone()  # as a driver stages pageable memory
    # A transfer, unlike a tensor operation, leaves version counters alone when it lands.
    host_target, host_source = (each.data for each in _values((target, source)))
    TIMELINE.current.submit(kind, lambda: host_target.copy_(_saturated(host_source, host_target.dtype)))
    if blocks:
        TIMELINE.current.synchronize()
    return target


def _saturated(values, dtype):
    narrows = values.dtype in (torch.int32, torch.int64) and dtype in (torch.uint8, torch.int8, torch.int16)
    return values.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max) if narrows else values


def _empty_with_pinning(*args, pin_memory=False, **kwargs):
    """Rounds up as torch's pinned allocator does."""
    tensor = _host_empty(*args, **kwargs)
    if pin_memory:
        if not METER.can_pin:
            raise RuntimeError("the simulated driver can't pin memory")
        METER.pinned[tensor.data_ptr()] = 1 << (tensor.nbytes - 1).bit_length()
        weakref.finalize(tensor.untyped_storage(), METER.pinned.pop, tensor.data_ptr(), None)
    return tensor


def _register_host_memory(address, size, flags):
    if not METER.can_pin or size > METER.largest_registration:
        return 1
    METER.pinned[address] = size
    return 0


CUDA_RUNTIME = types.SimpleNamespace(
    cudaHostRegister=_register_host_memory, cudaHostUnregister=lambda address: METER.pinned.pop(address)
)

MODULE = types.SimpleNamespace(
    cudart=lambda: CUDA_RUNTIME,  # without this it pins as XPU and NPU do, through the allocator
    Stream=Stream,
    stream=on_stream,
    current_stream=lambda device=None: TIMELINE.current,
    synchronize=lambda device=None: TIMELINE.synchronize(),
    device=lambda device: contextlib.nullcontext(),
    mem_get_info=lambda device=None: (METER.limit - METER.allocated, METER.limit),
    memory_allocated=lambda device=None: METER.allocated,
    memory_reserved=lambda device=None: METER.allocated,
    max_memory_allocated=lambda device=None: METER.peak,
    memory_stats=lambda device=None: {
        "allocated_bytes.all.current": METER.allocated,
        "allocated_bytes.all.peak": METER.peak,
        "num_ooms": METER.failures,
    },
    empty_cache=lambda: None,
    reset_peak_memory_stats=lambda device=None: setattr(METER, "peak", METER.allocated),
    is_available=lambda: True,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    device_count=lambda: 1,
    manual_seed_all=lambda seed: None,
    _sleep=lambda cycles: TIMELINE.current.submit("sleep", lambda: None),
    _is_in_bad_fork=lambda: False,
)

_setup_privateuseone_for_python_backend("npu", backend_module=MODULE)
torch.empty = _empty_with_pinning
torch.Tensor.pin_memory = lambda self: torch.empty(self.shape, dtype=self.dtype, pin_memory=True).copy_(self)

_KERNELS = torch.library.Library("aten", "IMPL", "PrivateUse1")


def _factory(op):
    def kernel(*args, **kwargs):
        return DeviceTensor(op(*args, **kwargs | {"device": torch.device("cpu")}))

    return kernel


def _arange(*args, **kwargs):
    if METER.is_strict:
        refuse_unchecked(aten.arange.default, args, kwargs)
    values = torch.arange(*args, dtype=kwargs.get("dtype"))
    tensor = DeviceTensor(torch.empty_like(values))
    TIMELINE.current.submit("compute", lambda target=tensor.values: target.copy_(values))
    return tensor


_KERNELS.impl("empty.memory_format", _factory(aten.empty.memory_format))
_KERNELS.impl("empty_strided", _factory(aten.empty_strided.default))
_KERNELS.impl("_copy_from", lambda source, target, non_blocking=False: _copy(target, source, non_blocking))
for _name in ("arange", "arange.start", "arange.start_step"):
    _KERNELS.impl(_name, _arange)
