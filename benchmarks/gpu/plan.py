"""Every row, the most valuable first, so that a run that is cut short has the figures that matter most."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.gpu.optimizers import OFFLOAD_MODES

SECTIONS = ("environment", "tests", "kernels", "training", "offload", "evidence")


class Row(NamedTuple):
    section: str
    function: str
    """In this package. It takes the machine and the labels, and yields figures as it gets them."""
    labels: Mapping[str, str]
    seconds: float = 180
    """After which the row counts as hung."""

    @property
    def title(self) -> str:
        return f"{self.section}: {', '.join(self.labels.values())}"


def _kernels(shapes: str, *optimizers: str) -> list[Row]:
    return [Row("kernels", "kernels.measure", {"shapes": shapes, "optimizer": name}) for name in optimizers]


def _training(model: str, *optimizers: str) -> list[Row]:
    return [Row("training", "training.measure", {"model": model, "optimizer": name}) for name in optimizers]


def _offload(*modes: str) -> list[Row]:
    return [Row("offload", "training.measure", {"model": "8B", "optimizer": mode}, seconds=300) for mode in modes]


def _tests(how: str) -> Row:
    return Row("tests", "tests.run", {"how": how}, seconds=360)


def _job(loop: str) -> Row:
    return Row("training", "job.check", {"loop": loop})


_MAIN = ("int8", "torch fused", "bitsandbytes 8-bit", "FlashOptim")
_MODES = list(OFFLOAD_MODES)

MACHINE = Row("environment", "environment.describe", {"what": "machine"})
ROWS = [
    MACHINE,
    Row("environment", "environment.first_steps", {"what": "first steps"}),
    _job("HF Trainer"),
    *_kernels("1B", *_MAIN),
    _tests("plain"),
    *_training("1B", "int8", "torch fused, fp32 weights", "bitsandbytes 8-bit"),
    *_kernels("8B", *_MAIN),
    *_kernels("LoRA", *_MAIN),
    Row("environment", "environment.bandwidths", {"what": "bandwidths"}),
    *_offload(*_MODES[:4]),
    _tests("with delays"),
    _tests("memcheck"),
    _job("plain loop"),
    *_kernels("1B", "int4", "int8, clipped", "torchao 8-bit", "FlashOptim, no residual"),
    *_offload(*_MODES[4:]),
    *_training("8B", "int8", "bitsandbytes 8-bit"),
    *_training("1B", "torch fused", "FlashOptim", "torchao 8-bit", "int4"),
    *_kernels("8B", "int4", "int8, clipped", "torchao 8-bit"),
    *_kernels("LoRA", "int8, clipped", "torchao 8-bit"),
    *_kernels("1B", "fp8", "bf16", "fp32", "lossless_bf16", "torch fused, fp32 weights", "torchao 4-bit"),
    _tests("racecheck"),
    Row("evidence", "evidence.compare", {"model": "124M"}, seconds=math.inf),
]


def choose(sections: Sequence[str], text: str, rehearse: bool) -> list[Row]:
    rows = [row for row in ROWS if row.section in sections and text.strip().lower() in row.title.lower()]
    return _each_label_once(rows) if rehearse else rows


def _each_label_once(rows: Iterable[Row]) -> list[Row]:
    """Leaves out the rows that only combine what earlier ones have tried."""
    chosen: list[Row] = []
    seen: set[tuple[str, str]] = set()
    for row in rows:
        if not seen.issuperset(row.labels.items()):
            chosen.append(row)
            seen.update(row.labels.items())
    return chosen
