"""Finds the model's weights in a checkpoint or beside it, and counts those that are not finite.

A format with blocks stores a non-finite moment as zero, so only the weights show that such a run has diverged.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leanadam.cli.opening import OPTIMIZER_FILES, progress_bar, read_checked

_MODEL_KEYS = ("state_dict", "model", "model_state_dict", "module")
_ZERO_KEYS = ("single_partition_of_fp32_groups", "fp32_flat_groups")
"""Under these, a shard of DeepSpeed's has a list of its master weights."""
_MODEL_FILES = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_DEEPEST = 3
_CHUNK = 2**20


@dataclass
class WeightsReport:
    checked: dict[str, int] = field(default_factory=dict)
    """The number of weights in each file, or at each place in the checkpoint."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The reason, by file."""
    non_finite: dict[str, int] = field(default_factory=dict)
    """By tensor."""

    def add(self, place: str, tensors: Mapping[str, Tensor]) -> None:
        self.checked[place] = sum(tensor.numel() for tensor in tensors.values())
        with progress_bar(f"Reading {place}", self.checked[place], quiet=not sys.stderr.isatty()) as bar:
            for name, tensor in tensors.items():
                wide = torch.float64 if tensor.dtype == torch.float64 else torch.float32  # fp8 has no isfinite
                if count := sum(int((~chunk.to(wide).isfinite()).sum()) for chunk in tensor.reshape(-1).split(_CHUNK)):
                    self.non_finite[f"{name} of {place}"] = count
                bar.update(tensor.numel())


def check_weights(path: Path, contents: Any, shapes: Collection[tuple[int, ...]]) -> WeightsReport:
    """`contents` is what `path` holds, and `shapes` are those of its optimizers' parameters."""
    report = WeightsReport()
    for place, tensors in _models_in(contents, "", shapes, _DEEPEST):
        report.add(place, tensors)
    for pattern in _MODEL_FILES if path.name in OPTIMIZER_FILES else ():
        for file in sorted(path.parent.glob(pattern)):
            try:
                saved = _read_safetensors(file) if file.suffix == ".safetensors" else read_checked(file)
            except (ValueError, OSError) as error:
                report.unreadable[file.name] = str(error)
            else:
                report.add(file.name, _floats(saved))
    return report


def _models_in(value: Any, place: str, shapes: Collection[Any], depth: int) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """A model is a dict of tensors that lies under a usual key, or has a tensor of a shape that is being trained.

    Other tensors may well be infinite, as a callback's best loss is at first.
    """
    if not isinstance(value, Mapping | list | tuple) or (isinstance(value, Mapping) and "param_groups" in value):
        return
    is_partitioned = place.endswith(tuple(f"[{key!r}]" for key in _ZERO_KEYS))
    tensors = _floats({f"partition {n}": each for n, each in enumerate(value)} if is_partitioned else value)
    has_usual_key = is_partitioned or place.endswith(tuple(f"[{key!r}]" for key in _MODEL_KEYS))
    if tensors and (has_usual_key or any(each.ndim and tuple(each.shape) in shapes for each in tensors.values())):
        yield place or "the top level", tensors
    if depth:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _models_in(item, f"{place}[{key!r}]", shapes, depth - 1)


def _floats(saved: Any) -> dict[str, Tensor]:
    """Tied weights appear once. An expanded tensor, such as a mask, is no weight."""
    distinct: dict[Any, tuple[str, Tensor]] = {}
    for name, value in saved.items() if isinstance(saved, Mapping) else ():
        is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.is_floating_point()
        if is_plain and value.nbytes <= value.untyped_storage().nbytes():
            distinct.setdefault((value.data_ptr(), value.shape, value.stride()), (str(name), value.detach()))
    return dict(distinct.values())


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ValueError("It needs the safetensors package, which leanadam's 'hf' extra installs.") from error
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"It is cut short or damaged ({error}).") from error
