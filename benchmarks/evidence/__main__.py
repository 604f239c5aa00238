"""Trains a Llama from scratch under each optimizer, on paired seeds, and compares held-out loss and bytes of state.

Short probes first choose a rate for each rule. Every run is recorded as it ends, and the same command resumes.
"""

from __future__ import annotations

import argparse
import shutil
from pathlib import Path

import torch

from benchmarks.evidence.comparison import Comparison
from benchmarks.evidence.contenders import CONTENDERS, REFERENCE
from benchmarks.evidence.run import SCALES, Job
from benchmarks.evidence.text import read_tokens
from benchmarks.results import MEASURED, table


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.evidence", description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, metavar="FILE", help="UTF-8 text. The end of each is held out")
    parser.add_argument("--model", choices=SCALES, default="3M", help="124M is for a GPU (default: %(default)s)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--steps", type=int, help="in place of 3,000")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, metavar="NAME", help="these, and fp32 AdamW")
    parser.add_argument("--workers", type=int, default=1, help="runs at a time, each on one thread")
    parser.add_argument("--out", type=Path, default=Path("build/evidence"), metavar="FOLDER", help="for evidence.json")
    parser.add_argument("--keep", action="store_true", help="copy that file to benchmarks/measured, to be published")
    args = parser.parse_args(argv)
    scale = SCALES[args.model]
    if args.steps is not None:
        scale = scale._replace(steps=args.steps, probe_steps=args.steps // 5)
    if args.seeds < 2 or args.workers < 1 or scale.probe_steps < 1:
        parser.error("it takes at least 2 seeds, 1 worker and 5 steps")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    try:
        job = Job(scale, read_tokens(args.texts, scale.size.vocabulary), args.device)
        comparison = Comparison.open(args.out.expanduser() / "evidence.json", job)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(
        f"{comparison.setup['epochs']} epochs a run. {comparison.path} has {len(comparison.results)} runs.", flush=True
    )
    comparison.finish(job, list(dict.fromkeys([REFERENCE, *(args.only or CONTENDERS)])), args.seeds, args.workers)
    print(comparison.caption(), table(comparison.table_of_probes()), table(comparison.table()), sep="\n\n")
    if args.keep:
        shutil.copy(comparison.path, MEASURED)


if __name__ == "__main__":
    main()
