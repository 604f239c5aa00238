"""Show a checkpoint's optimizer state: its formats, step, sizes and any values that are not finite."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections import Counter, defaultdict
from typing import Any

from leanadam.checkpoint.saved import SavedOptimizer, SavedState
from leanadam.checkpoint.values import bytes_in
from leanadam.choices import number, readable_size
from leanadam.cli.opening import add_file_argument, file_in, open_checkpoint, progress_bar
from leanadam.stored import TILE, Stored
from leanadam.weights import WIDE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the same as JSON")


def run(args: argparse.Namespace) -> None:
    _, optimizers = open_checkpoint(file_in(args.file))
    elements = sum(math.prod(state.shape) for optimizer in optimizers for state in optimizer.states)
    with progress_bar("Reading", elements, quiet=not sys.stderr.isatty()) as bar:
        reports = [_report(optimizer, bar) for optimizer in optimizers]
    print(json.dumps(reports, indent=2) if args.json else "\n\n".join(map(_as_text, reports)))


def _report(optimizer: SavedOptimizer, bar: Any) -> dict[str, Any]:
    totals: dict[tuple[str, str | None], Counter[str]] = defaultdict(Counter)
    non_finite = {}
    for state in optimizer.states:
        weights = None if state.source.weights is WIDE else state.source.weights.name
        totals[state.format, weights].update(tensors=1, elements=math.prod(state.shape), bytes=bytes_in(state.entry))
        if count := _count_non_finite(state, bar):
            non_finite[state.name] = count
    steps = [state.source.step for state in optimizer.states]
    return {
        "place": optimizer.place,
        "version": max(
            (each.entry["version"] for each in optimizer.states if isinstance(each.source, Stored)), default=None
        ),
        "steps": [min(steps, default=0), max(steps, default=0)],
        "groups": [
            {"params": len(group["params"])}
            | {key: number(key, group[key], -math.inf) for key in ("lr", "eps", "weight_decay")}
            for group in optimizer.groups
        ],
        "formats": [{"format": name, "weights": weights, **total} for (name, weights), total in totals.items()],
        "non_finite": non_finite,
    }


def _count_non_finite(state: SavedState, bar: Any) -> int:
    size, count = math.prod(state.shape), 0
    for start in range(0, size, 4 * TILE):
        stop = min(start + 4 * TILE, size)
        count += sum(len(each) - int(each.isfinite().sum()) for each in state.source.moments(start, stop).present())
        bar.update(stop - start)
    return count


def _as_text(report: dict[str, Any]) -> str:
    least, most = report["steps"]
    version = f", leanadam's format version {report['version']}" if report["version"] else ""
    place = f" at {report['place']}" if report["place"] else ""
    lines = [f"Optimizer{place}: step {least if least == most else f'{least} to {most}'}{version}"]
    for index, group in enumerate(report["groups"]):
        lines.append(f"  group {index}: " + ", ".join(f"{key} {value:g}" for key, value in group.items()))
    for row in report["formats"]:
        weights = f", {row['weights']} weights" if row["weights"] else ""
        lines.append(
            f"  {row['format']} state{weights}: {row['tensors']} tensor{'s' * (row['tensors'] != 1)}, "
            f"{row['elements']:,} parameters, {readable_size(row['bytes'])}, "
            f"{row['bytes'] / max(row['elements'], 1):.2f} bytes each"
        )
    places = ", ".join(f"{count:,} in {name}" for name, count in report["non_finite"].items())
    return "\n".join([*lines, f"  non-finite values: {places or 'none'}"])
