"""The optimizers that the benchmarks compare, and the shapes that they step. Peers are imported when first built."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import leanadam

Factory = Callable[..., torch.optim.Optimizer]

_LAYER = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768), *[(768,)] * 6]
GPT2_SHAPES = [(50257, 768), (1024, 768), *_LAYER * 12, (768,), (768,)]
_LLAMA_LAYER = [*[(2048, 2048), (512, 2048), (8192, 2048), (2048,)] * 2, (2048, 8192)]
LLAMA_1B_SHAPES = [(128256, 2048), *_LLAMA_LAYER * 16, (2048,)]
LORA_SHAPES = [(8, 1024), (1024, 8)] * 1000
_LLAMA_8B_LAYER = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
LLAMA_8B_MATRICES = [(128256, 4096), *_LLAMA_8B_LAYER * 32, (128256, 4096)]
ADAPTER_SHAPES = [shape for rows, columns in _LLAMA_8B_LAYER * 32 for shape in ((16, columns), (rows, 16))]


def ours(isa: str = "", cls: Factory = leanadam.AdamW, **fixed: Any) -> Factory:
    def build(params: Any, **options: Any) -> torch.optim.Optimizer:
        with mock.patch.dict(os.environ, LEANADAM_ISA=isa):
            return cls(params, **{"backend": "native", **fixed, **options})

    return build


def peer(module: str, name: str, **fixed: Any) -> Factory:
    def build(params: Any, **options: Any) -> torch.optim.Optimizer:
        factory: Factory = getattr(importlib.import_module(module), name)
        return factory(params, **fixed, **options)

    return build


TORCH = peer("torch.optim", "AdamW", fused=True)
DEEPSPEED = peer("deepspeed.ops.adam", "DeepSpeedCPUAdam")
OPTIMI_KAHAN = peer("optimi", "AdamW", kahan_sum=True)
LOW_BIT_PEERS = {
    "bitsandbytes 8-bit": peer("bitsandbytes.optim", "AdamW8bit"),
    "torchao 8-bit": peer("torchao.optim", "AdamW8bit"),
    "torchao fp8": peer("torchao.optim", "AdamWFp8"),
    "torchao 4-bit": peer("torchao.optim", "AdamW4bit"),
}


def make_params(shapes: list[tuple[int, ...]], dtype: torch.dtype, device: str = "cpu") -> list[torch.Tensor]:
    """With gradients whose scale differs by column, as real ones do."""
    params: list[torch.Tensor] = []
    for shape in shapes:
        param = torch.nn.Parameter(torch.empty(shape, device=device).normal_(0, 0.02).to(dtype))
        columns = torch.randn(shape[-1], device=device).mul(0.5).exp() * 1e-3
        param.grad = torch.randn(shape, device=device).mul_(columns).to(dtype)
        params.append(param)
    return params


def instruction_sets() -> list[str]:
    return list(importlib.import_module("leanadam._native").instruction_sets())
