"""Makes the docs' tables, and their pictures, from `measured/*.json`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import paired
from benchmarks.contenders import LOW_BIT_PEERS
from benchmarks.evidence.comparison import Comparison
from benchmarks.gpu import record
from benchmarks.results import MEASURED, table
from leanadam.formats import FORMATS

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if "<!-- table:" in page.read_text(encoding="utf-8")
]
GPU, EVIDENCE = MEASURED / "gpu.json", MEASURED / "evidence.json"
Rows = list[dict[str, Any]]

_HEADLINES = ("int8", "bitsandbytes 8-bit", "torchao 8-bit", "int4", "torchao 4-bit", "lossless", "DeepSpeedCPUAdam")


def rows_of(name: str) -> Rows:
    rows: Rows = json.loads((MEASURED / f"{name}.json").read_text())["rows"]
    return rows


def points() -> Rows:
    """Each format and peer with its size, its step error at beta2 0.999, and its time, unless it is made for GPUs."""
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
            "CPU step time": None if name in LOW_BIT_PEERS else row["ratio"]["median"],
        }
        for row in rows_of("speed")
        if (name := row["optimizer"]) in errors
    ]


def _headlines() -> Rows:
    speeds, by_name = ({row["optimizer"]: row for row in rows} for rows in (rows_of("speed"), points()))
    by_name["DeepSpeedCPUAdam"] = {"bytes a parameter": speeds["DeepSpeedCPUAdam"]["bytes each"], "step error": ""}
    ratios = {name: row["ratio"] for name, row in speeds.items() if name not in LOW_BIT_PEERS}
    rows: list[tuple[Any, ...]] = [("torch's fused fp32 AdamW", 8, 0, f"1 ({speeds['int8']['its ms']:.0f} ms)", "")]
    for name in _HEADLINES:
        label, point = f"leanadam `{name}`" if name in FORMATS else name, by_name[name]
        times = (ratios.get(each, "") for each in (name, f"{name}, AVX2"))
        rows.append((label, point["bytes a parameter"], point["step error"], *times))
    columns = ("optimizer", "bytes a parameter", "step error", "CPU step time, AVX-512", "CPU step time, AVX2")
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _excess(row: dict[str, Any]) -> str:
    if row["optimizer"] == paired.REFERENCE:
        return f"loss {row['loss']:.3f}, deviation {row['deviation']:.3f}"
    return paired.excess_of(row)


def _fidelity() -> Rows:
    merged: dict[str, dict[str, Any]] = {}
    for row in rows_of("fidelity"):
        own = merged.setdefault(row["optimizer"], {"optimizer": row["optimizer"]})
        own |= {f"{key}, beta2 {row['beta2']}": row[key]["median"] for key in ("step error", "drift")}
    return list(merged.values())


def _gpu_tables() -> str:
    if not GPU.exists():
        return "**Nothing has been measured on a GPU yet.**"
    results = record.Record.read(GPU).results.values()
    tables = ((name, record.rows_of(name, results)) for name in record.TABLES)
    legend = (ROOT / "benchmarks/gpu/legend.md").read_text(encoding="utf-8")
    return legend + "".join(f"\n**{name.capitalize()}**\n\n{table(rows)}\n" for name, rows in tables if rows).rstrip()


def keep_gpu_results(folders: list[Path]) -> None:
    """Adds them to those that are kept already. Of two results for one row, the later counts."""
    runs = [record.Record.read(folder / "results.json") for folder in folders]
    if rehearsals := [str(run.path) for run in runs if run.is_rehearsal]:
        raise ValueError(f"{', '.join(rehearsals)}: a rehearsal's figures mean nothing, so they are not published")
    kept = record.Record.read(GPU) if GPU.exists() else record.Record(GPU, is_rehearsal=False)
    # A failure's detail is left out, since it may name paths on the machine.
    kept.put(*(dataclasses.replace(result, detail="") for run in runs for result in run.results.values()))


def _gains() -> Rows:
    by_state: dict[str, dict[str, Any]] = {}
    for row in rows_of("gain"):
        own = by_state.setdefault(row["state"], {"state": row["state"]})
        for key in (key for key in row if key.startswith("gain")):
            own[row["rule"] + key.removeprefix("gain")] = f"{row[key]['median']:.3f}"
    return list(by_state.values())


_TABLES: dict[str, Callable[[], Rows]] = {
    "headlines": _headlines,
    "fidelity": _fidelity,
    "gain": _gains,
    "finetuning": lambda: [
        {"optimizer": row["optimizer"], "excess loss": _excess(row)} for row in rows_of("finetuning")
    ],
}


def _evidence() -> str:
    comparison = Comparison.read(EVIDENCE)
    picture = "![Held-out loss against bytes of state a parameter, with each seed](evidence.png)"
    return f"{comparison.caption()}.\n\n{table(comparison.table())}\n\n{picture}"


_TEXTS: dict[str, Callable[[], str]] = {
    "gpu": _gpu_tables,
    "evidence": _evidence,
    "probes": lambda: table(Comparison.read(EVIDENCE).table_of_probes()),
}


def with_tables(page: str) -> str:
    """Fills each stretch from `<!-- table: NAME -->` to `<!-- end -->`."""

    def filled(match: re.Match[str]) -> str:
        name = match[1]
        try:
            text = _TEXTS[name]() if name in _TEXTS else table(_TABLES[name]() if name in _TABLES else rows_of(name))
        except FileNotFoundError:
            text = "**This has not been measured yet.**"
        return f"<!-- table: {name} -->\n{text}\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", filled, page, flags=re.DOTALL)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", nargs="+", type=Path, metavar="FOLDER", help="first take in check_gpu.py's results")
    folders = parser.parse_args(argv).gpu
    if folders:
        try:
            keep_gpu_results(folders)
        except (OSError, ValueError) as error:
            parser.error(str(error))
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    if not folders:  # the pictures have no GPU figure in them
        from benchmarks import picture
        from benchmarks.evidence import picture as evidence_picture

        picture.draw(points(), ROOT / "docs/tradeoffs.png")
        if EVIDENCE.exists():
            evidence_picture.draw(Comparison.read(EVIDENCE), ROOT / "docs/evidence.png")


if __name__ == "__main__":
    main()
