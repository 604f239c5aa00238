"""A Muon step's time over `torch.optim.Muon`'s, on the CPU. The two take turns on the same matrices."""

from __future__ import annotations

import argparse
import statistics

import torch

import leanadam
from benchmarks.contenders import make_params
from benchmarks.results import report, summary
from benchmarks.speed import seconds

MATRICES: dict[str, list[tuple[int, ...]]] = {
    "400 LoRA factors of rank 8 and width 1,024": [(8, 1024), (1024, 8)] * 200,
    "8 layers of width 128": [*[(128, 128)] * 4, (256, 128), (256, 128), (128, 256)] * 8,
    "1 layer of GPT-2": [(768, 2304), (768, 768), (768, 3072), (3072, 768)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, rows = parser.parse_args().rounds, []
    for name, shapes in MATRICES.items():
        params = make_params(shapes, torch.float32)
        optimizers = [each(params, lr=1e-5) for each in (torch.optim.Muon, leanadam.Muon, leanadam.Muon8bit)]
        times = [[seconds(each.step) for each in optimizers] for _ in range(1 + rounds)][1:]  # the first allocates
        ratios = {
            type(optimizers[index]).__name__: summary([each[index] / each[0] for each in times]) for index in (1, 2)
        }
        rows.append({"matrices": name, "torch's ms": 1e3 * statistics.median(each[0] for each in times), **ratios})
    report("muon_speed", rows)


if __name__ == "__main__":
    main()
