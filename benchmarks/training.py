"""Whether fidelity shows in training: held-out loss minus fp32 AdamW's, from the same seed and batches."""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import LOW_BIT_PEERS, TORCH, Factory, ours
from benchmarks.language_model import SEQUENCE, backward, make_model, read_words
from benchmarks.results import report

STEPS, WARM_UP = 600, 30
CONTENDERS = {
    **{state: ours(state=state) for state in ("int8", "fp8", "int4")},
    "torchao 4-bit": LOW_BIT_PEERS["torchao 4-bit"],
}


def held_out_loss(build: Factory, ids: torch.Tensor, beta2: float, seed: int, lr: float = 3e-3) -> float:
    """Trains on the first nine tenths of the text, and evaluates on the rest."""
    train, held_out = ids.tensor_split([len(ids) * 9 // 10])
    model, generator = make_model(seed), torch.Generator().manual_seed(seed)
    optimizer = build(model.parameters(), lr=lr, betas=(0.9, beta2), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / WARM_UP, 1 - step / STEPS))
    for _ in range(STEPS):
        backward(model, train, generator)
        optimizer.step()
        schedule.step()
    rows = held_out[: len(held_out) // SEQUENCE * SEQUENCE].view(-1, SEQUENCE)
    with torch.no_grad():
        return float(model(rows, labels=rows).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="WikiText-2's validation split, for the published figures")
    parser.add_argument("--seeds", type=int, default=4, help="at least 2")
    args = parser.parse_args()
    ids, seeds = read_words(args.text), range(max(args.seeds, 2))
    rows: list[dict[str, Any]] = []
    for beta2 in (0.999, 0.95):
        baseline = [held_out_loss(TORCH, ids, beta2, seed) for seed in seeds]
        for name, build in CONTENDERS.items():
            print(f"beta2 {beta2}, {name}", flush=True)
            excess = [held_out_loss(build, ids, beta2, seed) - baseline[seed] for seed in seeds]
            rows.append(
                {
                    "beta2": beta2,
                    "optimizer": name,
                    "excess loss": statistics.mean(excess),
                    "standard error": statistics.stdev(excess) / len(excess) ** 0.5,
                    "fp32's loss": statistics.mean(baseline),
                }
            )
    report("training", rows, keep=args.text is not None)


if __name__ == "__main__":
    main()
