"""Translation in fairseq, from preprocessing to BLEU, with `cpu_adam`. Other flags go on to fairseq-train."""

from __future__ import annotations

import argparse
import itertools
import random
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from corpus import read_lines

Pairs = list[tuple[str, str]]
SPLITS = ("train", "valid", "test")

TRAINING = """
    --arch transformer --share-decoder-input-output-embed --encoder-normalize-before --decoder-normalize-before
    --encoder-layers 2 --encoder-embed-dim 128 --encoder-ffn-embed-dim 256 --encoder-attention-heads 4
    --decoder-layers 2 --decoder-attention-heads 4 --dropout 0.1 --criterion label_smoothed_cross_entropy
    --label-smoothing 0.1 --adam-betas (0.9,0.98) --lr 3e-3 --lr-scheduler inverse_sqrt --clip-norm 1
    --max-tokens 1024 --num-workers 0 --disable-validation --no-epoch-checkpoints --log-format simple
"""


def built_in_corpus() -> dict[str, Pairs]:
    """English into German, where "has" moves the verb to the end."""
    sizes = {"small": "kleine", "big": "große", "old": "alte", "young": "junge", "tired": "müde"}
    nouns = {"cat": "katze", "woman": "frau", "goat": "ziege", "mouse": "maus", "duck": "ente", "cow": "kuh"}
    verbs = {"seen": "gesehen", "heard": "gehört", "found": "gefunden", "called": "gerufen"}
    phrases = [(f"the {size} {noun}", f"die {sizes[size]} {nouns[noun]}") for size in sizes for noun in nouns]
    pairs = [
        (f"{who[0]} has {verb} {whom[0]} .", f"{who[1]} hat {whom[1]} {verbs[verb]} .")
        for who, verb, whom in itertools.product(phrases, verbs, phrases)
    ]
    random.Random(0).shuffle(pairs)
    return {"train": pairs[100:], "valid": pairs[:50], "test": pairs[50:100]}


def read_pairs(source: Path, target: Path) -> Pairs:
    """Line by line where the files have as many lines as each other, and else by their lines that aren't blank."""
    sides = ["\n".join(read_lines(path)).rstrip().split("\n") for path in (source, target)]
    if len(sides[0]) != len(sides[1]):
        sides = [[line for line in side if line] for side in sides]
    if len(sides[0]) != len(sides[1]):
        raise SystemExit(f"{source} has {len(sides[0])} sentences, and {target} has {len(sides[1])}.")
    if pairs := [(first, second) for first, second in zip(*sides, strict=True) if first and second]:
        return pairs
    raise SystemExit(f"{source} and {target} have no sentences.")


def fairseq(*arguments: object) -> None:
    print("+ leanadam-fairseq", shlex.join(map(str, arguments)), flush=True)
    if status := subprocess.call([sys.executable, "-m", "leanadam_fairseq", *map(str, arguments)]):
        raise SystemExit(status)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, help="a folder of tokenised train.en, train.de, valid.en and so on")
    parser.add_argument("--languages", nargs=2, default=("en", "de"), metavar=("SOURCE", "TARGET"))
    parser.add_argument("--optimizer", default="cpu_adam")
    parser.add_argument("--steps", type=int, default=200)
    args, others = parser.parse_known_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    source, target = args.languages
    corpus = built_in_corpus()
    if args.data:
        corpus = {name: read_pairs(args.data / f"{name}.{source}", args.data / f"{name}.{target}") for name in SPLITS}

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for split, pairs in corpus.items():
            for language, lines in zip(args.languages, zip(*pairs, strict=True), strict=True):
                (work / f"{split}.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
        texts = [f"--{split}pref={work / split}" for split in SPLITS]
        rare_words = ("--thresholdsrc", 3, "--thresholdtgt", 3)
        fairseq("preprocess", "-s", source, "-t", target, *texts, *rare_words, "--destdir", work / "bin")
        length = ("--max-update", args.steps, "--warmup-updates", args.steps // 10 + 1)
        fairseq(
            "train",
            work / "bin",
            "--optimizer",
            args.optimizer,
            *TRAINING.split(),
            *length,
            "--save-dir",
            work,
            *others,
        )
        fairseq("generate", work / "bin", "--path", work / "checkpoint_last.pt", "--beam", 4, "--quiet")


if __name__ == "__main__":
    main()
