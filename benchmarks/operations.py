"""The operations in a step of the `torch` backend on an accelerator, for which the meta device stands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import leanadam
from benchmarks.contenders import ADAPTER_SHAPES, GPT2_SHAPES, Factory
from benchmarks.results import report

_STEPS: dict[str, tuple[Sequence[tuple[int, ...]], dict[str, Any]]] = {
    "One tensor of 100M elements": ([(24415, 4096)], {}),
    "The same, with clipping": ([(24415, 4096)], {"max_grad_norm": 1.0}),
    "GPT-2: 124M elements in 148 tensors": (GPT2_SHAPES, {}),
    "LoRA: 42M elements in 448 tensors": (ADAPTER_SHAPES, {}),
}


class Counter(TorchDispatchMode):
    """Meta tensors have no values, so the host reads zeros from them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations = self.views = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        self.views += op.is_view
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 0
        if op is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        return op(*args, **(kwargs or {}))


@mock.patch.object(torch.nn.Parameter, "is_meta", False, create=True)
@mock.patch("leanadam.backends.check_step", mock.Mock())
def count_a_step(
    factory: Factory, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype = torch.bfloat16, **options: Any
) -> Counter:
    sizes = list(map(math.prod, shapes))
    memory = torch.empty(sum(sizes), dtype=dtype, device="meta")  # which gives each an address of its own
    params = [torch.nn.Parameter(part.view(shape)) for part, shape in zip(memory.split(sizes), shapes, strict=True)]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer, counter = factory(params, **options), Counter()
    with Counter():
        optimizer.step()
    with counter:
        optimizer.step()
    return counter


def main() -> None:
    counts = {name: count_a_step(leanadam.AdamW8bit, shapes, **options) for name, (shapes, options) in _STEPS.items()}
    rows = [
        {
            "A step of `AdamW8bit` on bf16 weights": name,
            "Operations": each.operations,
            "Without views, which launch nothing": each.operations - each.views,
        }
        for name, each in counts.items()
    ]
    report("operations", rows)


if __name__ == "__main__":
    main()
