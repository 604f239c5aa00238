"""Write a copy of a checkpoint, as a file or as a folder to resume from, with its optimizer state in another format."""

from __future__ import annotations

import argparse
import math
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from leanadam.checkpoint import to_bitsandbytes
from leanadam.checkpoint.export import torch_group
from leanadam.checkpoint.files import has_checksums, write_file
from leanadam.checkpoint.pickles import Opaque
from leanadam.checkpoint.saved import SavedOptimizer, SavedState
from leanadam.cli.opening import NO_CHECKSUMS, add_file_argument, as_path, file_in, open_checkpoint, progress_bar
from leanadam.cli.output import staged
from leanadam.formats import FACTORED, FORMATS
from leanadam.formats.blocks import BlockFormat
from leanadam.formats.coding import choose_coding
from leanadam.formats.stored import Stored
from leanadam.options.checks import one_of, readable_size
from leanadam.options.groups import completed, read_group, rule_of
from leanadam.options.settings import read_settings
from leanadam.placement import PLACEMENTS, Placement
from leanadam.placement.resident import CPU
from leanadam.state.convert import convert
from leanadam.state.marks import marks
from leanadam.state.vocabulary import vocabulary_matrices
from leanadam.tensors.shards import Shard
from leanadam.weights import NEAREST

_FACTORED = {"factored": "int4"} | {each.name: state for state, each in FACTORED.items()}
"""The targets that are for `AdamWFactored`, each with its `state`."""
_FOREIGN = "torch", "bitsandbytes"
_TARGETS = (*_FOREIGN, *FORMATS, *_FACTORED)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_argument(parser)
    parser.add_argument("--to", required=True, metavar="FORMAT", help=f"one of {', '.join(_TARGETS)}")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="a file, or with a final / a new folder")
    parser.add_argument("--block-size", type=int, help="for a block format (default: its own)")
    parser.add_argument(
        "--optim-bits", type=int, choices=(8, 32), help="for bitsandbytes (default: 8 from 8 bits or fewer, or else 32)"
    )
    parser.add_argument("--force", action="store_true", help="replace the file OUT, unless it is the input")


def run(args: argparse.Namespace) -> None:
    target, path, output = one_of("--to", args.to, _TARGETS), file_in(args.file), as_path(args.output)
    if args.block_size is not None and not isinstance(FORMATS.get(_FACTORED.get(target, target)), BlockFormat):
        raise ValueError(f"--block-size is for a format with blocks of any size, and {target} has none.")
    if args.optim_bits is not None and target != "bitsandbytes":
        raise ValueError(f"--optim-bits is for --to bitsandbytes, and {target} names its own bits.")
    if not output.parent.is_dir():
        raise ValueError(f"Can't write {output}: there is no folder {output.parent}.")
    as_folder = args.output.endswith(("/", os.sep)) or output.is_dir()
    if as_folder:
        _check_new_folder(args.file, path, output)
    else:
        _check_new_file(path, output, args.force)
    inside = path.relative_to(args.file) if as_folder else Path()  # a new folder is laid out as the input is

    contents, optimizers = open_checkpoint(path)
    with staged(output) as stage:
        _convert_in_place(contents, optimizers, target, args, stage.parent)
        print(f"Writing {output}", file=sys.stderr)
        if as_folder:
            _copy_folder(path.parent, stage / inside.parent, leaving_out=path)
        write_file(contents, stage / inside)

    written = output / inside
    print(f"Wrote {written}: {readable_size(written.stat().st_size)}, from {readable_size(path.stat().st_size)}.")
    if as_folder:
        print(f"The other files of {path.parent} were copied beside it, unchanged.")
    elif args.file.is_dir():
        print("That is the optimizer's file alone. For a folder to resume from, end OUT with a /.")
    if target in _FOREIGN and any(state.source.weights.specs for each in optimizers for state in each.states):
        print(f"{target} has no place for the weights' extra bits, so they were left out.")
    if not has_checksums(path):
        print(NO_CHECKSUMS.format(path))


def _check_new_file(path: Path, output: Path, force: bool) -> None:
    if output.exists() and output.samefile(path):
        raise ValueError(f"{output} is the input, which is never replaced: give another name.")
    if output.exists() and not force:
        raise ValueError(f"{output} exists: give another name, or --force to replace it.")


def _check_new_folder(given: Path, path: Path, output: Path) -> None:
    if not given.is_dir():
        raise ValueError(f"The output {output} is a folder, and the input is a file: give two files or two folders.")
    if os.path.lexists(output):
        raise ValueError(f"{output} exists, and a folder is never written over anything: give a new name.")
    if output.resolve().is_relative_to(path.parent.resolve()):
        raise ValueError(f"{output} is inside {path.parent}, which it would be a copy of: give another name.")


def _copy_folder(source: Path, target: Path, leaving_out: Path) -> None:
    """`shutil.copytree` would copy permissions too, and a read-only folder could be neither finished nor removed."""
    target.mkdir(parents=True)
    for each in source.iterdir():
        if each.is_dir():
            _copy_folder(each, target / each.name, leaving_out)
        elif each != leaving_out:
            shutil.copyfile(each, target / each.name)


def _convert_in_place(
    contents: Any, optimizers: list[SavedOptimizer], target: str, args: argparse.Namespace, folder: Path
) -> None:
    is_fairseq = isinstance(contents, Mapping) and "optimizer_history" in contents
    elements = sum(math.prod(state.shape) for optimizer in optimizers for state in optimizer.states)
    with progress_bar("Converting", elements) as bar:
        for optimizer in optimizers:
            if target == "bitsandbytes":
                converted = _for_bitsandbytes(optimizer, args.optim_bits, _workspace(target, folder), bar)
            else:
                converted = _converted(optimizer, target, args.block_size, _workspace(target, folder), bar)
            optimizer.state_dict.update(_for_torch(converted, is_fairseq) if target == "torch" else converted)
    if is_fairseq and target in _FOREIGN and all(_is_adams(group) for each in optimizers for group in each.groups):
        _rename_for_stock_adam(contents["optimizer_history"])


def _workspace(target: str, folder: Path) -> Placement:
    """Files beside the output, so that the state need not fit in memory. Lossless state has to."""
    on_disk = not target.startswith("lossless") and sys.platform != "win32"
    settings = read_settings({"placement": "disk", "offload_dir": folder} if on_disk else {"placement": "cpu"})
    return PLACEMENTS[settings["placement"]](settings)


def _converted(
    optimizer: SavedOptimizer, target: str, block_size: int | None, workspace: Placement, bar: Any
) -> dict[str, Any]:
    storage = {"state": "fp32" if target == "torch" else _FACTORED.get(target, target), "block_size": block_size}
    groups = [{"seed": 0, **_under_rule_for(target, group), **storage} for group in optimizer.groups]
    embeddings = vocabulary_matrices({number: state.shape for number, state in enumerate(optimizer.states)})
    options = {
        id(old): read_group(completed(_built(new), {})) for old, new in zip(optimizer.groups, groups, strict=True)
    }

    def empty(number: int, state: SavedState) -> Stored:
        weights, (rule, _, asked, seed) = (
            NEAREST if target == "torch" else state.source.weights,
            options[id(state.group)],
        )
        asked = asked._replace(weights=weights)
        if target not in _FACTORED:
            asked = asked._replace(buffers=rule.buffers_in(state.source.names))
        asked = asked.for_embeddings() if number in embeddings else asked
        coding = choose_coding(asked, state.shape, state.stand_in.dtype, weights)
        return Stored.empty(coding, Shard.whole(state.shape), CPU, state.stand_in.dtype, seed, state.source.stream or 0)

    targets = [empty(*each) for each in enumerate(optimizer.states)]
    workspace.reserve(targets)
    entries = dict(optimizer.state_dict["state"])
    for state, stored in zip(optimizer.states, targets, strict=True):
        stored = stored._replace(tensors=workspace.allocate(stored))
        convert(state.source, stored, state.stand_in)
        own = {
            "step": torch.tensor(state.source.step),
            **stored.tensors,
            **({} if target == "torch" else marks(stored)),
        }
        entries[state.key] = {**state.source.others, **own}
        bar.update(stored.layout.size)
    return {"state": entries, "param_groups": groups}


def _under_rule_for(target: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """AdamW and its factored form continue each other."""
    rule = rule_of({"rule": "adam", **group})
    if target not in _FACTORED:
        kept = {key: value for key, value in group.items() if key != "factor_embeddings"}
        return kept | {"rule": rule.approximates} if rule.approximates else kept
    if (rule.approximates or rule.name) != "adam":
        raise ValueError(f"Only AdamW's state can be factored, and this is the '{rule.name}' rule's.")
    # Another library's group may not say how it decays. AdamWFactored would decouple that too.
    return {"decoupled_weight_decay": True, "factor_embeddings": False, **group, "rule": "adam_factored"}


def _for_bitsandbytes(optimizer: SavedOptimizer, bits: int | None, workspace: Placement, bar: Any) -> dict[str, Any]:
    groups = [to_bitsandbytes.translate_group(_under_rule_for("bitsandbytes", each)) for each in optimizer.groups]
    targets = [
        Stored.empty(to_bitsandbytes.coding_for(state, bits), Shard.whole(state.shape), CPU, torch.float32)
        for state in optimizer.states
    ]
    workspace.reserve(targets)
    entries = dict(optimizer.state_dict["state"])
    for state, stored in zip(optimizer.states, targets, strict=True):
        entries[state.key] = {
            **state.source.others,
            **to_bitsandbytes.write_entry(state.source, workspace.allocate(stored)),
        }
        bar.update(stored.layout.size)
    return {"state": entries, "param_groups": groups}


def _built(group: Mapping[str, Any]) -> dict[str, Any]:
    """Without what is only carried over, such as betas in one of Hydra's lists."""
    return {key: value for key, value in group.items() if not isinstance(value, Opaque)}


def _for_torch(converted: Mapping[str, Any], is_fairseq: bool) -> dict[str, Any]:
    for entry in (entry for entry in converted["state"].values() if isinstance(entry, dict) and "step" in entry):
        entry["step"] = int(entry["step"]) if is_fairseq else entry["step"].float()
    groups = [({"amsgrad": False} if _is_adams(each) else {}) | torch_group(each) for each in converted["param_groups"]]
    return {**converted, "param_groups": groups}


def _is_adams(group: Mapping[str, Any]) -> bool:
    rule = rule_of({"rule": "adam", **group})
    return "adam" in (rule.kernel, rule.approximates)


def _rename_for_stock_adam(history: Any) -> None:
    """fairseq resumes only under the class name that it saved."""
    for record in history[-1:] if isinstance(history, list) else ():
        if isinstance(record, dict) and str(record.get("optimizer_name")).startswith(("Lean", "FairseqCPUAdam")):
            record["optimizer_name"] = "FairseqAdam"
