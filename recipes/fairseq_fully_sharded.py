"""fairseq's own example of `cpu_adam`: a GPT-3 that is sharded over all GPUs, with weights and state on the host.

Other flags go on to fairseq-train, such as `--state int8`, `--use-sharded-state` or `--arch transformer_lm_gpt3_13`.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import torch

from corpus import read_text
from fairseq_translation import fairseq

SHARDING = "--ddp-backend fully_sharded --fp16 --fp16-init-scale 4 --cpu-offload"
TRAINING = """
    --checkpoint-activations --task language_modeling --tokens-per-sample 2048 --batch-size 8
    --arch transformer_lm_gpt3_small --optimizer cpu_adam --adam-betas (0.9,0.98)
    --lr 0.0001 --lr-scheduler polynomial_decay --warmup-updates 5 --log-format json --log-interval 1
"""
SMALL = """
    --decoder-layers 2 --decoder-embed-dim 64 --decoder-attention-heads 2 --tokens-per-sample 32 --batch-size 2
    --lr 0.003 --num-workers 0 --max-valid-steps 2
"""


def has_gpu() -> bool:
    return torch.cuda.is_available()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--text", type=Path, help="a text file to learn from")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save-dir", type=Path, help="where to save, and to resume from; by default nothing is saved")
    parser.add_argument("--small", action="store_true", help="a tiny model, which is also what runs without a GPU")
    args, others = parser.parse_known_args(argv)
    if args.steps <= 5:
        parser.error("--steps must be more than the 5 steps of warm-up")
    lines = read_text(args.text).splitlines()
    if len(lines) < 20:
        parser.error(f"--text needs at least 20 lines, and has {len(lines)}")
    if not has_gpu():
        print(f"fairscale needs a GPU, and there is none. This trains a tiny model without: {SHARDING}")
    flags = TRAINING + (SMALL if args.small or not has_gpu() else "") + (SHARDING if has_gpu() else "")

    with tempfile.TemporaryDirectory() as folder:
        work, held_out = Path(folder), len(lines) // 20
        for split, part in {"train": lines[held_out:], "valid": lines[:held_out]}.items():
            (work / split).write_text("\n".join(part) + "\n", encoding="utf-8")
        texts = ("--trainpref", work / "train", "--validpref", work / "valid")
        fairseq("preprocess", "--only-source", *texts, "--thresholdsrc", 3, "--destdir", work / "bin")
        length = ("--max-update", args.steps, "--total-num-update", args.steps)
        saving = ("--save-dir", args.save_dir) if args.save_dir else ("--no-save", "--save-dir", work)
        fairseq("train", work / "bin", *flags.split(), *length, *saving, *others)


if __name__ == "__main__":
    main()
