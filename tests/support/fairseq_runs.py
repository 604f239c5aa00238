"""fairseq's own commands on a tiny translation task, in this process."""

import importlib
import sys
from unittest import mock

import torch

import fairseq_translation
import leanadam_fairseq  # noqa: F401

MODEL = """
    --arch transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 64 --encoder-ffn-embed-dim 64
    --encoder-attention-heads 2 --decoder-attention-heads 2 --batch-size 8 --lr 0.003 --num-workers 0 --cpu
    --disable-validation --no-progress-bar
"""


def fairseq(command, *arguments):
    with mock.patch.object(sys, "argv", [command, *map(str, arguments)]):
        importlib.import_module(f"fairseq_cli.{command}").cli_main()


def preprocess(folder):
    pairs = fairseq_translation.built_in_corpus()["train"][:200]
    for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        (folder / f"text.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    texts = [f"--{split}pref={folder / 'text'}" for split in fairseq_translation.SPLITS]
    fairseq("preprocess", "-s", "en", "-t", "de", *texts, "--destdir", folder)
    return folder


def training_arguments(data, folder, flags):
    """Four updates, with a checkpoint after two."""
    return [data, *MODEL.split(), "--max-update", 4, "--save-interval-updates", 2, "--save-dir", folder, *flags.split()]


def train(data, folder, flags, resume_from=None):
    resume = ["--restore-file", resume_from / "checkpoint_1_2.pt"] if resume_from else []
    fairseq("train", *training_arguments(data, folder, flags), *resume)


def outcome(folder, name="checkpoint_last.pt"):
    saved = torch.load(folder / name)
    # Without a buffer that is never initialised, and copies that fairseq makes on load for its fast path.
    weights = {key: value for key, value in saved["model"].items() if key.endswith((".weight", ".bias"))}
    return {"model": weights, **saved["last_optimizer_state"]}
