"""The CPU time that `leanadam run` adds to a command that does nothing: once, and for each Python under it."""

from __future__ import annotations

import os
import resource
import subprocess
import sys

from benchmarks.results import report, summary

_ROUNDS = 15
_PYTHON = [sys.executable, "-c", "pass"]
_RUN = [sys.executable, "-c", "from leanadam_run.command import main; main()", "run"]  # as the console script does


def cpu_ms(command: list[str], environment: dict[str, str] | None = None) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, env=environment, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return 1e3 * (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def main() -> None:
    variables = subprocess.run([*_RUN, "env", "-0"], check=True, capture_output=True).stdout
    inherited = dict(line.split("=", 1) for line in os.fsdecode(variables).split("\0") if line)
    rounds = [(cpu_ms(_PYTHON), cpu_ms(_PYTHON, inherited), cpu_ms([*_RUN, *_PYTHON])) for _ in range(_ROUNDS)]
    rows = [
        {"part": "the launcher", "CPU ms": summary([launched - under for _, under, launched in rounds])},
        {"part": "each Python under it", "CPU ms": summary([under - plain for plain, under, _ in rounds])},
    ]
    report("startup", rows)


if __name__ == "__main__":
    main()
