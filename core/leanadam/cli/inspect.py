"""Show a checkpoint's optimizer state: its formats, step and sizes, and any moments or weights that are not finite."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections import Counter, defaultdict
from typing import Any

from leanadam.checkpoint.files import has_checksums
from leanadam.checkpoint.saved import SavedOptimizer, SavedState
from leanadam.cli.opening import NO_CHECKSUMS, add_file_argument, file_in, open_checkpoint, progress_bar
from leanadam.cli.saved_weights import WeightsReport, check_weights
from leanadam.formats import FACTORED, FORMATS
from leanadam.formats.blocks import BlockFormat
from leanadam.options.checks import number, readable_size
from leanadam.state.values import bytes_in
from leanadam.tensors.layout import TILE
from leanadam.weights import WIDE

_MOST_NAMED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the same as JSON")


def run(args: argparse.Namespace) -> None:
    contents, optimizers = open_checkpoint(path := file_in(args.file))
    shapes = [state.shape for optimizer in optimizers for state in optimizer.states]
    weights, checksums = check_weights(path, contents, set(shapes)), has_checksums(path)
    with progress_bar("Reading", sum(map(math.prod, shapes)), quiet=not sys.stderr.isatty()) as bar:
        reports = [_report(optimizer, weights, bar) | {"checksums": checksums} for optimizer in optimizers]
    paragraphs = [*map(_as_text, reports), *[NO_CHECKSUMS.format(path)] * (not checksums)]
    print(json.dumps(reports, indent=2) if args.json else "\n\n".join(paragraphs))


def _report(optimizer: SavedOptimizer, weights: WeightsReport, bar: Any) -> dict[str, Any]:
    totals: dict[tuple[str, str | None], Counter[str]] = defaultdict(Counter)
    non_finite, zeros = {}, 0
    for state in optimizer.states:
        mode = None if state.source.weights is WIDE else state.source.weights.name
        totals[state.format, mode].update(tensors=1, elements=math.prod(state.shape), bytes=bytes_in(state.entry))
        counts = _count_values(state, bar)
        zeros += counts["zero"]
        if counts["non_finite"]:
            non_finite[state.name] = counts["non_finite"]
    steps = [state.source.step for state in optimizer.states]
    return {
        "place": optimizer.place,
        "version": max((each.entry["version"] for each in optimizer.states if "version" in each.entry), default=None),
        "steps": [min(steps, default=0), max(steps, default=0)],
        "groups": [
            {"params": len(group["params"])}
            | {key: number(key, group[key], -math.inf) for key in ("lr", "eps", "weight_decay") if key in group}
            for group in optimizer.groups
        ],
        "formats": [{"format": name, "weights": mode, **total} for (name, mode), total in totals.items()],
        "non_finite": non_finite | weights.non_finite,
        "zeros_in_blocks": zeros,
        "weights_checked": weights.checked,
        "weights_unreadable": weights.unreadable,
    }


def _count_values(state: SavedState, bar: Any) -> Counter[str]:
    size, counts = math.prod(state.shape), Counter[str]()
    for start in range(0, size, 4 * TILE):
        stop = min(start + 4 * TILE, size)
        moments = state.source.moments(start, stop)
        counts["non_finite"] += sum(len(each) - int(each.isfinite().sum()) for each in moments)
        if _hides_non_finite(state.format):
            counts["zero"] += stop - start - max(int(each.count_nonzero()) for each in moments)
        bar.update(stop - start)
    return counts


def _hides_non_finite(format_name: str) -> bool:
    """A NaN would spoil its block's scale, so it is stored as zero."""
    is_factored = any(each.name == format_name for each in FACTORED.values())
    return is_factored or isinstance(FORMATS.get(format_name), BlockFormat)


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
    if zeros := report["zeros_in_blocks"]:
        lines.append(f"  moments that are zero: those of {zeros:,} parameters, from no gradient or a non-finite one")
    checked = ", ".join(f"{count:,} in {place}" for place, count in report["weights_checked"].items())
    lines.append(f"  weights checked: {checked or 'none'}")
    lines += [f"  can't check {name}. {reason}" for name, reason in report["weights_unreadable"].items()]
    return "\n".join([*lines, f"  non-finite values: {_verdict(report)}"])


def _verdict(report: dict[str, Any]) -> str:
    if found := [f"{count:,} in {name}" for name, count in report["non_finite"].items()]:
        others = len(found) - _MOST_NAMED
        return ", ".join(found[:_MOST_NAMED]) + f", and more in {others} other tensors" * (others > 0)
    if report["weights_checked"] and not report["weights_unreadable"]:
        return "none"
    if any(_hides_non_finite(row["format"]) for row in report["formats"]):
        return "unknown. This state stores them as zero, so only the model's weights can show them"
    return "none in the optimizer's state"
