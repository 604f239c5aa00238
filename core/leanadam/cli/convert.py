"""Write a copy of a checkpoint with its optimizer state in another format."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from leanadam.checkpoint.convert import convert
from leanadam.checkpoint.entries import marks
from leanadam.checkpoint.export import torch_group
from leanadam.checkpoint.files import write_file
from leanadam.checkpoint.saved import SavedOptimizer, SavedState
from leanadam.choices import one_of, readable_size
from leanadam.cli.opening import add_file_argument, as_path, file_in, open_checkpoint, progress_bar
from leanadam.formats import FORMATS
from leanadam.formats.blocks import BlockFormat
from leanadam.optimizer import AdamW
from leanadam.options import read_group
from leanadam.placement import PLACEMENTS, Need, Placement, Settings
from leanadam.placement.resident import CPU
from leanadam.plans import make_plan
from leanadam.stored import Stored
from leanadam.weights import NEAREST

_TARGETS = ("torch", *FORMATS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_argument(parser)
    parser.add_argument("--to", required=True, metavar="FORMAT", help=f"one of {', '.join(_TARGETS)}")
    parser.add_argument("-o", "--output", required=True, metavar="OUT")
    parser.add_argument("--block-size", type=int, help="for a block format (default: its own)")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists, unless it is the input")


def run(args: argparse.Namespace) -> None:
    target, path, output = one_of("--to", args.to, _TARGETS), file_in(args.file), as_path(args.output)
    if args.output.endswith(("/", os.sep)):
        raise ValueError(f"The output must be a file, and {args.output} names a folder.")
    if args.block_size is not None and not isinstance(FORMATS.get(target), BlockFormat):
        raise ValueError(f"--block-size is for a format with blocks, and {target} has none.")
    _check_output(path, output, args.force)
    contents, optimizers = open_checkpoint(path)
    is_fairseq = isinstance(contents, dict) and "optimizer_history" in contents
    states = [state for optimizer in optimizers for state in optimizer.states]

    with progress_bar("Converting", sum(math.prod(state.shape) for state in states)) as bar:
        for optimizer in optimizers:
            converted = _converted(optimizer, target, args.block_size, _workspace(target, output), bar)
            optimizer.state_dict.update(_for_torch(converted, is_fairseq) if target == "torch" else converted)
        if is_fairseq and target == "torch":
            _rename_for_stock_adam(contents["optimizer_history"])
        bar.set_description("Writing")
        write_file(contents, output)

    print(f"Wrote {output}: {readable_size(output.stat().st_size)}, from {readable_size(path.stat().st_size)}.")
    if target == "torch" and any(state.source.weights.specs for state in states):
        print("torch has no place for the weights' extra bits, so they were left out.")


def _check_output(path: Path, output: Path, force: bool) -> None:
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"The output must be a file in a folder that exists, and {output} is not.")
    if output.exists() and output.samefile(path):
        raise ValueError(f"{output} is the input, which is never replaced: give another name.")
    if output.exists() and not force:
        raise ValueError(f"{output} exists: give another name, or --force to replace it.")


def _workspace(target: str, output: Path) -> Placement:
    """Files beside the output, so that the state need not fit in memory. Lossless state has to."""
    on_disk = not target.startswith("lossless") and sys.platform != "win32"
    settings = Settings("disk" if on_disk else "cpu", None, 1.0, None, None, output.parent)
    return PLACEMENTS[settings.placement](settings)


def _converted(
    optimizer: SavedOptimizer, target: str, block_size: int | None, workspace: Placement, bar: Any
) -> dict[str, Any]:
    storage = {"state": "fp32" if target == "torch" else target, "block_size": block_size}
    defaults = AdamW([{"params": []}], backend="torch").defaults
    groups = [{"seed": 0, **group, **storage} for group in optimizer.groups]
    options = {id(old): read_group(defaults | new) for old, new in zip(optimizer.groups, groups, strict=True)}

    def need(state: SavedState) -> Need:
        weights = NEAREST if target == "torch" else state.source.weights
        asked = options[id(state.group)].storage._replace(weights=weights, amsgrad=state.source.amsgrad)
        plan = make_plan(asked, state.shape, state.stand_in.dtype, weights)
        return Need(plan, plan.layout(state.shape, state.shape), CPU, state.stand_in.dtype)

    workspace.reserve([need(state) for state in optimizer.states])
    entries = {}
    for state in optimizer.states:
        source, (plan, layout, *_) = state.source, need(state)
        stored = Stored(
            plan,
            layout,
            workspace.allocate(need(state)),
            options[id(state.group)].seed,
            source.stream,
            source.step,
            0,
            0,
        )
        convert(source, stored, state.stand_in)
        entries[state.key] = {
            "step": torch.tensor(source.step),
            **stored.tensors,
            **({} if target == "torch" else marks(stored)),
        }
        bar.update(layout.size)
    return {"state": entries, "param_groups": groups}


def _for_torch(converted: Mapping[str, Any], is_fairseq: bool) -> dict[str, Any]:
    for entry in converted["state"].values():
        entry["step"] = int(entry["step"]) if is_fairseq else entry["step"].float()
    return {
        **converted,
        "param_groups": [{"amsgrad": False, **torch_group(group)} for group in converted["param_groups"]],
    }


def _rename_for_stock_adam(history: Any) -> None:
    """fairseq resumes only under the class name that it saved."""
    for record in history[-1:] if isinstance(history, list) else ():
        if isinstance(record, dict) and str(record.get("optimizer_name")).startswith(("Lean", "FairseqCPUAdam")):
            record["optimizer_name"] = "FairseqAdam"
