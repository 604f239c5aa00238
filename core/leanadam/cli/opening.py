"""What the commands that take a checkpoint share: finding its file, and reading it."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from leanadam.checkpoint.files import read_file
from leanadam.checkpoint.pickles import Opaque
from leanadam.checkpoint.saved import SavedOptimizer, optimizers_in

OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")
"""As HF's Trainer and accelerate name them, in a folder that also holds the model."""
NO_CHECKSUMS = "{} was saved without checksums, so damage to its values would go unnoticed."


def add_file_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=as_path,
        help="an optimizer.pt, its folder, a Trainer's output folder, or a checkpoint of Lightning or fairseq",
    )


def as_path(text: str) -> Path:
    return Path(text).expanduser()


def file_in(path: Path) -> Path:
    """In a Trainer's output folder, that of the checkpoint that the Trainer would resume from."""
    if not path.is_dir():
        return path
    for name in OPTIMIZER_FILES:
        if (path / name).exists():
            return path / name
    numbered = [each for each in path.iterdir() if re.fullmatch(r"checkpoint-\d+", each.name) and each.is_dir()]
    if not numbered:
        raise ValueError(_why_no_file(path))
    latest = max(numbered, key=lambda each: int(each.name.partition("-")[2]))
    print(f"The latest checkpoint is {latest}.", file=sys.stderr)
    return file_in(latest)


def _why_no_file(folder: Path) -> str:
    if metadata := next(filter(Path.exists, (folder / ".metadata", folder / "optimizer_0" / ".metadata")), None):
        return (
            f"{metadata.parent} is a distributed checkpoint. Make one file of it first, with "
            f"`python -m torch.distributed.checkpoint.format_utils dcp_to_torch {metadata.parent} whole.pt`."
        )
    if any(folder.glob("*/*_optim_states.pt")) or any(folder.glob("global_step*")):
        return f"{folder} is a checkpoint of DeepSpeed's: name one rank's *_optim_states.pt, in global_stepN."
    if (folder / "trainer_state.json").exists() or re.fullmatch(r"checkpoint-\d+", folder.name):
        return f"{folder} has no optimizer.pt: it was saved with save_only_model, or not to the end. Name another."
    files = sorted(each.name for each in folder.iterdir() if each.suffix in (".ckpt", ".pt", ".pth"))
    example = f", such as {folder / files[-1]}" if files else ""
    return f"{folder} is a folder with no optimizer.pt and no checkpoint-N: name the checkpoint's file{example}."


def read_checked(path: Path) -> Any:
    with progress_bar(f"Checking {path.name}", path.stat().st_size, "B", quiet=not sys.stderr.isatty()) as bar:
        return read_file(path, bar.update)


def open_checkpoint(path: Path) -> tuple[Any, list[SavedOptimizer]]:
    try:
        if path.suffix == ".safetensors":
            raise ValueError("A .safetensors file holds a model's weights: name its folder, or the optimizer's file.")
        contents = read_checked(path)
        if type(contents) is Opaque:
            raise ValueError(
                f"It is a whole pickled {contents.name}, which can't be read without running its code. If you trust "
                "it, load it yourself, and save the optimizer's state_dict()."
            )
        return contents, optimizers_in(contents)
    except ValueError as error:
        raise ValueError(f"Can't read {path}. {error}") from error


def progress_bar(description: str, total: int, unit: str = " parameters", quiet: bool = False) -> Any:
    return tqdm(desc=description, total=total, unit=unit, unit_scale=True, leave=False, disable=quiet)
