"""Time for each parameter at Llama 3.2 1B's shapes, over that at GPT-2 124M's, in alternation. It takes 15 GB."""

from __future__ import annotations

import statistics

import torch

from benchmarks.contenders import GPT2_SHAPES, LLAMA_1B_SHAPES, make_params, ours
from benchmarks.results import report, summary
from benchmarks.speed import seconds

_ROUNDS = 15


def main() -> None:
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        models = [make_params(list(shapes), dtype) for shapes in (GPT2_SHAPES, LLAMA_1B_SHAPES)]
        for state in ("int8", "int4"):
            runs = [(ours(state=state)(params, lr=1e-5), sum(param.numel() for param in params)) for params in models]
            times = [[1e9 * seconds(optimizer.step) / count for optimizer, count in runs] for _ in range(2 + _ROUNDS)][
                2:
            ]
            small, large = map(statistics.median, zip(*times, strict=True))
            ratio = summary([at_large / at_small for at_small, at_large in times])
            rows.append(
                {"state": state, "weights": str(dtype)[6:], "ns at 124M": small, "ns at 1.2B": large, "ratio": ratio}
            )
            del runs
        del models
    report("scale", rows)


if __name__ == "__main__":
    main()
