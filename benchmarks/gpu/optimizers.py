"""The optimizers that the rows compare. All keep their defaults, apart from the options here."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.checkout import admit_peers
from benchmarks.gpu.machine import Machine, Missing, check_backend, require


class Contender(NamedTuple):
    factory: str
    options: Mapping[str, Any]
    dtype: torch.dtype = torch.bfloat16
    """Of the weights."""

    @property
    def package(self) -> str:
        return self.factory.partition(".")[0]

    def build(self, params: Iterable[torch.Tensor], machine: Machine, **options: Any) -> Any:
        if self.package == "leanadam":
            options["backend"], _ = machine.backend_for(self.options.get("placement", "device"))
        module, _, name = self.factory.rpartition(".")
        return getattr(importlib.import_module(module), name)(params, **{**self.options, **options})

    def check_backend(self, optimizer: Any, machine: Machine) -> None:
        if self.package == "leanadam":
            check_backend(optimizer, machine.backend_for(self.options.get("placement", "device"))[1])


def _ours(state: str = "int8", **options: Any) -> Contender:
    return Contender("leanadam.AdamW", {"state": state, "weights": "stochastic", **options})


OFFLOAD_MODES = {
    f"{placement}, {gradients}": _ours(placement=placement, gradients=gradients)
    for placement, gradients in (
        ("device", "keep"),
        ("cpu", "offload"),
        ("swap", "keep"),
        ("device", "release"),
        ("cpu", "keep"),
        ("swap", "release"),
        ("cpu", "release"),
        ("swap", "offload"),
        ("device", "offload"),
        ("disk", "keep"),
    )
}
CONTENDERS = {
    **{state: _ours(state) for state in ("int8", "int4", "fp8", "bf16", "fp32", "lossless_bf16")},
    "int8, clipped": _ours(max_grad_norm=1.0),
    "torch fused": Contender("torch.optim.AdamW", {"fused": True}),
    "torch fused, fp32 weights": Contender("torch.optim.AdamW", {"fused": True}, torch.float32),
    "bitsandbytes 8-bit": Contender("bitsandbytes.optim.AdamW8bit", {}),
    "torchao 8-bit": Contender("torchao.optim.AdamW8bit", {"bf16_stochastic_round": True}),
    "torchao 4-bit": Contender("torchao.optim.AdamW4bit", {"bf16_stochastic_round": True}),
    "FlashOptim": Contender("flashoptim.FlashAdamW", {}),
    "FlashOptim, no residual": Contender("flashoptim.FlashAdamW", {"master_weight_bits": None}),
}


def find(name: str, machine: Machine) -> Contender:
    """Raises `Missing` before any time goes into a model."""
    contender = (CONTENDERS | OFFLOAD_MODES)[name]
    if contender.package not in ("leanadam", "torch"):
        admit_peers()
        require(contender.package)
    if contender.package == "flashoptim" and not machine.is_real:
        raise Missing("a GPU, without which FlashOptim refuses to start")
    return contender
