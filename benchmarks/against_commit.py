"""Time per CPU step of the installed leanadam, over that of an earlier commit. Below 1 is faster than it was.

Each version runs in a process of its own, and they take turns step by step, so that both meet the same state of a noisy
machine. Each pass starts new processes, since where a process's memory happens to lie can change its speed.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.contenders import GPT2_SHAPES, LORA_SHAPES
from benchmarks.results import report, summary

_ROOT = Path(__file__).parents[1]
_MODELS = {"gpt2": GPT2_SHAPES, "layer": GPT2_SHAPES[2:14], "lora": LORA_SHAPES}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_PAUSE_SECONDS = 0.02  # the threads of the process that has just stepped spin for a while before they sleep

Ask = Callable[[dict[str, Any]], Any]


class Python(NamedTuple):
    command: list[str]
    environment: dict[str, str]


class Row(NamedTuple):
    model: str
    dtype: str
    state: str
    isa: str


def built(commit: str, folder: Path) -> Python:
    """This Python and its packages, with that commit's leanadam in front."""
    archive, site = folder / "source.tar", folder / "site"
    subprocess.run(["git", "archive", "--prefix=source/", "--output", archive, commit], cwd=_ROOT, check=True)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, archive], check=True)
    # Without -S, the import hook of an editable install would come before PYTHONPATH.
    return Python([sys.executable, "-S"], {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])})


@contextlib.contextmanager
def timer(python: Python) -> Iterator[tuple[str, Ask]]:
    """The folder of the process's leanadam, and a function that times a step, of a new optimizer if one is given."""
    command, environment = [*python.command, "-m", "benchmarks.step_timer"], os.environ | python.environment
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=_ROOT, env=environment, stdin=pipe, stdout=pipe, text=True) as process:

        def answer() -> Any:
            assert process.stdout
            return json.loads(process.stdout.readline() or sys.exit(f"{python.command[0]} failed: see above."))

        def ask(request: dict[str, Any]) -> Any:
            time.sleep(_PAUSE_SECONDS)
            print(json.dumps(request), file=process.stdin, flush=True)
            return answer()

        yield answer(), ask


def measure(row: Row, now: Ask, earlier: Ask, rounds: int, threads: int | None) -> Iterator[tuple[float, float]]:
    """Pairs of seconds. Which side goes first alternates."""
    request = {"shapes": _MODELS[row.model], "dtype": _DTYPES[row.dtype], "isa": row.isa.replace("best", "")}
    for side in (now, earlier):  # these two steps allocate the state and fill the caches
        side(request | {"options": {"state": row.state, "cpu_threads": threads}})
        side({})
    for number in range(rounds):
        seconds = {side: side({}) for side in ((now, earlier) if number % 2 else (earlier, now))}
        yield seconds[now], seconds[earlier]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    earlier = parser.add_mutually_exclusive_group(required=True)
    earlier.add_argument("commit", nargs="?", help="to build in a temporary folder")
    earlier.add_argument("--python", help="one that has the earlier version installed already")
    parser.add_argument("--states", nargs="+", default=["fp32", "bf16", "fp16", "int8", "fp8", "int4", "lossless"])
    parser.add_argument("--dtypes", nargs="+", default=["fp32", "bf16"], choices=_DTYPES, help="of the weights")
    parser.add_argument("--isas", nargs="+", default=["best"], help="values of LEANADAM_ISA, or 'best'")
    models = "GPT-2's 124M parameters, one of its layers, or 2,000 small tensors"
    parser.add_argument("--models", nargs="+", default=["gpt2", "lora"], choices=_MODELS, help=models)
    parser.add_argument("--threads", type=int, help="(default: torch's)")
    parser.add_argument("--passes", type=int, default=3, help="over all rows")
    parser.add_argument("--rounds", type=int, default=8, help="for each row in a pass")
    args = parser.parse_args()
    if min(args.passes, args.rounds) < 1:
        parser.error("--passes and --rounds must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    rows = itertools.starmap(Row, itertools.product(args.models, args.dtypes, args.states, args.isas))
    timings: dict[Row, list[tuple[float, float]]] = {row: [] for row in rows}
    with tempfile.TemporaryDirectory() as folder:
        python = Python([args.python], {}) if args.python else built(args.commit, Path(folder))
        for number in range(args.passes):
            with timer(Python([sys.executable], {})) as (ours, now), timer(python) as (theirs, earlier):
                print(f"Pass {number + 1}: {ours} against {theirs}{', which is itself' * (ours == theirs)}", flush=True)
                for row, pairs in timings.items():
                    pairs += measure(row, now, earlier, args.rounds, args.threads)
    results = [
        row._asdict()
        | {
            "ratio": summary([own / other for own, other in pairs]),
            "ms": 1e3 * statistics.median(own for own, _ in pairs),
            "earlier ms": 1e3 * statistics.median(other for _, other in pairs),
        }
        for row, pairs in timings.items()
    ]
    report("against_commit", results, keep=False)


if __name__ == "__main__":
    main()
