"""One side of `against_commit`: it times a step on request, with whichever leanadam its Python imports.

It must run under every released version, so it uses public names only and imports no other benchmark.
Each line in is a request in JSON, and each line out is the answer.
"""

from __future__ import annotations

import functools
import json
import os
import sys
import time
from typing import Any

import torch

import leanadam


@functools.lru_cache(maxsize=1)
def _params(shapes: tuple[tuple[int, ...], ...], dtype: str) -> list[torch.Tensor]:
    """The same on both sides, since the time of lossless state depends on the values."""
    torch.manual_seed(0)
    params: list[torch.Tensor] = []
    for shape in shapes:
        params.append(torch.nn.Parameter(torch.randn(shape).mul_(0.02).to(getattr(torch, dtype))))
        params[-1].grad = torch.randn(shape).mul_(torch.randn(shape[-1]).mul(0.5).exp() * 1e-3).to(params[-1].dtype)
    return params


def _build(shapes: list[list[int]], dtype: str, isa: str, options: dict[str, Any]) -> torch.optim.Optimizer:
    os.environ["LEANADAM_ISA"] = isa
    return leanadam.AdamW(_params(tuple(map(tuple, shapes)), dtype), lr=1e-5, backend="native", **options)


def main() -> None:
    print(json.dumps(os.path.dirname(leanadam.__file__)), flush=True)
    for line in sys.stdin:
        if request := json.loads(line):
            optimizer = None  # frees the last one's state first
            optimizer = _build(**request)
        assert optimizer is not None
        start = time.perf_counter()
        optimizer.step()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
