"""Prints a benchmark's rows as a table, and keeps them as data with what they were measured on."""

from __future__ import annotations

import json
import platform
import re
import statistics
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

MEASURED = Path(__file__).with_name("measured")

_PACKAGES = (
    "leanadam",
    "torch",
    "triton",
    "transformers",
    "bitsandbytes",
    "torchao",
    "flashoptim",
    "deepspeed",
    "torch-optimi",
)


def summary(samples: Sequence[float]) -> dict[str, float]:
    """The median, and the range of the middle 80%."""
    deciles = statistics.quantiles(samples, n=10, method="inclusive") if len(samples) > 1 else samples
    return {"median": statistics.median(samples), "p10": deciles[0], "p90": deciles[-1]}


def table(rows: Sequence[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([_cell(row.get(key, "")) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def report(name: str, rows: Sequence[dict[str, Any]], keep: bool = True) -> None:
    print(table(rows))
    if keep:
        path = MEASURED / f"{name}.json"
        path.write_text(json.dumps({"environment": environment(), "rows": rounded(rows)}, indent=1) + "\n")


def rounded(rows: Sequence[dict[str, Any]]) -> Any:
    return json.loads(json.dumps(rows), parse_float=lambda text: float(f"{float(text):.4g}"))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    if isinstance(value, dict):
        return f"{_cell(value['median'])} ({_cell(value['p10'])} to {_cell(value['p90'])})"
    return (f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}") if isinstance(value, float) else str(value)


def environment() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    packages = reversed(list(metadata.distributions()))  # so that the one that is imported counts
    installed = {(each.name or "").lower().replace("_", "-"): each.version for each in packages}
    return {
        "processor": model[1] if model else platform.processor(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **{name: installed[name] for name in _PACKAGES if name in installed},
    }
