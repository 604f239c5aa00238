"""BLEU of `recipes/fairseq_translation.py` on Multi30k, under leanadam's `cpu_adam` and under fairseq's own `adam`."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.results import table

_RECIPE = Path(__file__).parents[1] / "recipes/fairseq_translation.py"
_STEPS = 2000
_OPTIMIZERS = {"fairseq's `adam`": "adam", "leanadam's `cpu_adam`": "cpu_adam"}


def bleu(data: Path, optimizer: str, steps: int) -> str:
    command = [sys.executable, str(_RECIPE), "--data", str(data), "--steps", str(steps), "--optimizer", optimizer]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return str(re.findall(r"BLEU4 = ([\d.]+)", output)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with Multi30k's tokenised train.en, train.de and so on")
    parser.add_argument("--steps", type=int, default=_STEPS)
    args = parser.parse_args()
    rows = [{"optimizer": label, "BLEU": bleu(args.data, name, args.steps)} for label, name in _OPTIMIZERS.items()]
    print(table(rows))


if __name__ == "__main__":
    main()
