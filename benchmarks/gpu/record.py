"""The results of one or more runs on one kind of GPU: their file, and their tables."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.gpu import plan
from benchmarks.results import rounded, table

TABLES = ("environment", "tests", "job", "kernels", "training", "offload", "evidence")


@dataclasses.dataclass
class Result:
    title: str
    table: str
    labels: dict[str, str]
    outcome: str
    """"ok", "missing", "out of memory", "failed" or "no time"."""
    detail: str = ""
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    seconds: float = 0

    @staticmethod
    def of(row: plan.Row, outcome: str) -> Result:
        return Result(row.title, "job" if row.function == "job.check" else row.section, dict(row.labels), outcome)

    def __str__(self) -> str:
        return f"{self.title}: {self.outcome}" + f" ({self.detail})" * bool(self.detail)


class Record:
    def __init__(self, path: Path, is_rehearsal: bool) -> None:
        self.path, self.is_rehearsal = path, is_rehearsal
        self.results: dict[str, Result] = {}

    @staticmethod
    def read(path: Path) -> Record:
        try:
            saved = json.loads(path.read_text())
            record = Record(path, saved["rehearsal"])
            record.results = {each["title"]: Result(**each) for each in saved["rows"]}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not what check_gpu.py writes ({error!r})") from error
        return record

    @staticmethod
    def open(folder: Path, is_rehearsal: bool) -> Record:
        """To add to."""
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "results.json"
        record = Record.read(path) if path.exists() else Record(path, is_rehearsal)
        if record.is_rehearsal != is_rehearsal:
            raise ValueError(f"{path} can't hold both a rehearsal and a real run: name another folder")
        return record

    def has_ended(self, row: plan.Row) -> bool:
        """The evidence may have been missing only its text, and keeps a record of its own to go on from."""
        unfinished = ("no time", "missing") if row.section == "evidence" else ("no time",)
        return row.title in self.results and self.results[row.title].outcome not in unfinished

    def put(self, *results: Result) -> None:
        """Each replaces its row's earlier result, unless there was no time for it. Then the file is written."""
        for result in results:
            earlier = self.results.get(result.title)
            if earlier and earlier.figures.get("GPU") != result.figures.get("GPU"):
                gpus = f"{earlier.figures['GPU']} and {result.figures['GPU']}"
                raise ValueError(f"figures from {gpus} don't belong together in {self.path}")
            if not (earlier and result.outcome == "no time"):
                self.results[result.title] = result
        order = {row.title: number for number, row in enumerate(plan.ROWS)}
        self.results = dict(sorted(self.results.items(), key=lambda item: order.get(item[0], len(order))))
        rows = rounded([dataclasses.asdict(result) for result in self.results.values()])
        draft = self.path.with_suffix(".part")
        draft.write_text(json.dumps({"rehearsal": self.is_rehearsal, "rows": rows}, indent=1) + "\n")
        draft.replace(self.path)

    def report(self, results: list[Result]) -> str:
        started = [result for result in results if result.outcome != "no time"]
        parts = [f"{name}\n{table(rows)}" for name in TABLES if (rows := rows_of(name, started))]
        parts.append(
            "\n".join(str(result) for result in started if result.outcome != "ok") or "Every row that ended is ok."
        )
        if unfinished := len(results) - len(started):
            parts.append(f"There was no time for {unfinished} rows: run this again with --resume.")
        return "\n\n".join(parts + ["A rehearsal: its times and sizes mean nothing."] * self.is_rehearsal)


def rows_of(name: str, results: Iterable[Result]) -> list[dict[str, Any]]:
    """A row that didn't end well stays in its table, with its outcome."""
    chosen = [result for result in results if result.table == name]
    if name == "environment":
        return [
            {"what": key, "value": value}
            for each in chosen
            for key, value in (
                each.figures | ({} if each.outcome == "ok" else {each.labels["what"]: each.outcome})
            ).items()
        ]
    if name == "evidence":
        return [row for each in chosen for row in each.figures.values() or [each.labels | {"outcome": each.outcome}]]
    sizes = list(dict.fromkeys(next(iter(each.labels.values())) for each in chosen))
    chosen.sort(key=lambda each: sizes.index(next(iter(each.labels.values()))))
    return [each.labels | {"outcome": each.outcome} | each.figures for each in chosen]
