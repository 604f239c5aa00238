"""Lets the training benchmarks run on a CPU without bf16 instructions, where torch's products are up to 60x slower."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm, torch.ops.aten.baddbmm)


class ThroughFp32(TorchDispatchMode):
    """Takes each product of bf16 matrices in fp32 and rounds it once, as the bf16 instructions do."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func.overloadpacket not in _PRODUCTS or args[0].dtype != torch.bfloat16 or not args[0].is_cpu:
            return func(*args, **kwargs)
        out = kwargs.pop("out", None)
        product = func.overloadpacket(*(each.float() for each in args), **kwargs)
        return product.bfloat16() if out is None else out.copy_(product)


def fast_bf16_products() -> contextlib.AbstractContextManager[Any]:
    if torch.cpu._is_avx512_bf16_supported():
        return contextlib.nullcontext()
    return ThroughFp32()  # type: ignore[no-untyped-call]
