"""Makes the docs' tables, and the README's picture, from `measured/*.json`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.results import MEASURED, table

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
Rows = list[dict[str, Any]]

_HEADLINES = ("int8", "bitsandbytes 8-bit", "torchao 8-bit", "int4", "torchao 4-bit", "lossless")


def rows_of(name: str) -> Rows:
    rows: Rows = json.loads((MEASURED / f"{name}.json").read_text())["rows"]
    return rows


def points() -> Rows:
    """Each format and peer with its size, its step error at beta2 0.999, and its time."""
    errors = {row["optimizer"]: row["step error"]["median"] for row in rows_of("fidelity") if row["beta2"] == 0.999}
    errors |= {"lossless": 0, "fp32": 0}
    trained = next(
        float(row["bytes each"]) for row in rows_of("memory") if row["state"] == "lossless" and "distil" in row["on"]
    )
    return [
        {
            "optimizer": name,
            "bytes a parameter": trained if name == "lossless" else row["bytes each"],
            "step error": errors[name],
            "CPU step time": row["ratio"]["median"],
        }
        for row in rows_of("speed")
        if (name := row["optimizer"]) in errors
    ]


def _headlines() -> Rows:
    by_name = {row["optimizer"]: row for row in points()}
    reference = dict(zip(by_name["int8"], ("torch's fused fp32 AdamW", 8, 0, 1), strict=True))
    return [
        reference,
        *(by_name[name] | {"optimizer": name if " " in name else f"leanadam `{name}`"} for name in _HEADLINES),
    ]


def _excess(row: dict[str, Any]) -> str:
    if not any(row["excess by seed"]):
        return f"loss {row['loss']:.3f}, deviation {row['deviation']:.3f}"
    return f"{row['excess']:+.4f} ± {row['standard error']:.4f}"


def _by_beta2(name: str, cells: Callable[[dict[str, Any]], dict[str, Any]]) -> Rows:
    merged: dict[str, dict[str, Any]] = {}
    for row in rows_of(name):
        own = merged.setdefault(row["optimizer"], {"optimizer": row["optimizer"]})
        own |= {f"{key}, beta2 {row['beta2']}": value for key, value in cells(row).items()}
    return list(merged.values())


_TABLES: dict[str, Callable[[], Rows]] = {
    "headlines": _headlines,
    "fidelity": lambda: _by_beta2("fidelity", lambda row: {key: row[key]["median"] for key in ("step error", "drift")}),
    "training": lambda: _by_beta2("training", lambda row: {"excess loss": _excess(row)}),
    "finetuning": lambda: [
        {"optimizer": row["optimizer"], "excess loss": _excess(row)} for row in rows_of("finetuning")
    ],
}


def with_tables(page: str) -> str:
    """Fills each stretch from `<!-- table: NAME -->` to `<!-- end -->`."""

    def filled(match: re.Match[str]) -> str:
        rows = _TABLES[match[1]]() if match[1] in _TABLES else rows_of(match[1])
        return f"<!-- table: {match[1]} -->\n{table(rows)}\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", filled, page, flags=re.DOTALL)


def main() -> None:
    from benchmarks.picture import draw

    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw(points(), ROOT / "docs/tradeoffs.png")


if __name__ == "__main__":
    main()
