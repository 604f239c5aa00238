"""What the commands that take a checkpoint share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from tqdm import tqdm

from leanadam.checkpoint.files import read_file
from leanadam.checkpoint.saved import SavedOptimizer, optimizers_in


def add_file_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=as_path, help="an optimizer.pt or its folder, or a checkpoint of Lightning or fairseq"
    )


def as_path(text: str) -> Path:
    return Path(text).expanduser()


def file_in(path: Path) -> Path:
    if not path.is_dir():
        return path
    if (path / ".metadata").exists():
        raise ValueError(
            f"{path} is a distributed checkpoint. Make one file of it first, with "
            f"`python -m torch.distributed.checkpoint.format_utils dcp_to_torch {path} whole.pt`."
        )
    for name in ("optimizer.pt", "optimizer.bin"):
        if (path / name).exists():
            return path / name
    raise ValueError(f"{path} is a folder with no optimizer.pt: name the checkpoint's file.")


def open_checkpoint(path: Path) -> tuple[Any, list[SavedOptimizer]]:
    try:
        contents = read_file(path)
        return contents, optimizers_in(contents)
    except ValueError as error:
        raise ValueError(f"Can't read {path}. {error}") from error


def progress_bar(description: str, elements: int, quiet: bool = False) -> Any:
    return tqdm(desc=description, total=elements, unit=" parameters", unit_scale=True, leave=False, disable=quiet)
