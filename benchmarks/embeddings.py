"""Whether embeddings need fp32 state: held-out loss minus fp32 AdamW's, with their state low-bit and with it fp32."""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path
from typing import Any

import torch

import leanadam
from benchmarks.contenders import TORCH, Factory
from benchmarks.language_model import VOCABULARY, read_words
from benchmarks.results import report
from benchmarks.training import held_out_loss


def contender(state: Any, embedding_state: Any) -> Factory:
    def build(params: Any, **options: Any) -> torch.optim.Optimizer:
        words, positions, *others = params
        assert len(words) == VOCABULARY
        overrides = dict.fromkeys((words, positions), embedding_state)
        return leanadam.AdamW([words, positions, *others], state=state, state_overrides=overrides, **options)

    return build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="WikiText-2's validation split, for the published figures")
    args = parser.parse_args()
    ids, seeds = read_words(args.text), range(5)
    baseline = [held_out_loss(TORCH, ids, 0.999, seed, lr=1e-3) for seed in seeds]
    rows = []
    for state in ("int8", "int4"):
        for embedding_state in (state, "fp32"):
            build = contender(state, embedding_state)
            excess = [held_out_loss(build, ids, 0.999, seed, lr=1e-3) - baseline[seed] for seed in seeds]
            rows.append(
                {
                    "state": state,
                    "embedding state": embedding_state,
                    "excess loss": statistics.mean(excess),
                    "standard error": statistics.stdev(excess) / len(excess) ** 0.5,
                }
            )
    report("embeddings", rows, keep=args.text is not None)


if __name__ == "__main__":
    main()
