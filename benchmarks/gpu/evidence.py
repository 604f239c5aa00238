"""The training comparison of `benchmarks.evidence`, at 124M parameters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmarks.evidence.comparison import Comparison
from benchmarks.evidence.contenders import CONTENDERS, REFERENCE
from benchmarks.evidence.run import SCALES, Job
from benchmarks.evidence.text import read_tokens
from benchmarks.gpu.checkout import admit_peers
from benchmarks.gpu.machine import Machine, Missing, require


def compare(machine: Machine, model: str) -> Iterator[dict[str, Any]]:
    """It goes on from the runs that `machine.folder` has."""
    if not machine.texts:
        raise Missing("the files of --text")
    admit_peers()
    require("tokenizers", "bitsandbytes")
    scale = SCALES[model if machine.is_real else "toy"]
    job = Job(scale, read_tokens(machine.texts, scale.size.vocabulary), machine.device)
    comparison = Comparison.open(machine.folder / "evidence.json", job)
    names = list(CONTENDERS) if machine.is_real else [REFERENCE, "int8"]
    comparison.finish(job, names, seeds=3 if machine.is_real else 2)
    yield {row["optimizer"]: row for row in comparison.table()}
