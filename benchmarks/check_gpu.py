"""Tests and measures this checkout on a GPU. It needs no network and no install: see docs/gpu.md.

Each row runs in a process of its own, the most valuable first, and is written to `results.json` as it ends.
"""

from __future__ import annotations

import argparse
import dataclasses
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.gpu import checkout, plan, processes
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.record import Record, Result


def parse_arguments(argv: list[str] | None) -> tuple[argparse.Namespace, list[plan.Row], Record]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", action="extend", choices=plan.SECTIONS, help="these sections alone")
    parser.add_argument("--rows", default="", metavar="TEXT", help="only the rows with this in their names")
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help="for results.json and log.txt (default: in build/gpu)"
    )
    parser.add_argument("--seconds", type=float, default=560, help="after which it stops (default: %(default)s)")
    parser.add_argument("--resume", action="store_true", help="run only the rows that --out has no outcome for")
    parser.add_argument(
        "--text", nargs="+", type=Path, default=[], metavar="FILE", help="for `evidence`: 500 MB of it make one epoch"
    )
    parser.add_argument("--rehearse", action="store_true", help="at toy size without a GPU, to check this script")
    parser.add_argument("--list", action="store_true", help="name the rows, and run none")
    args = parser.parse_args(argv)
    if not (rows := plan.choose(args.only or plan.SECTIONS, args.rows, args.rehearse)):
        parser.error(f"no row of these sections has '{args.rows}' in its name: --list names them")
    if args.list:
        print(*(row.title for row in rows), sep="\n")
        parser.exit()
    if absent := [str(path) for path in args.text if not path.expanduser().is_file()]:
        parser.error(f"--text: there is no file {', '.join(absent)}")
    args.out = (args.out or checkout.WORK / ("rehearsal" if args.rehearse else "results")).expanduser().resolve()
    try:
        record = Record.open(args.out, args.rehearse)
    except (OSError, ValueError) as error:
        parser.error(f"--out: {error}")
    return args, [row for row in rows if not (args.resume and record.has_ended(row))], record


def main(argv: list[str] | None = None) -> None:
    args, rows, record = parse_arguments(argv)
    deadline, log = time.monotonic() + args.seconds, args.out / "log.txt"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the row in progress is stopped too
    checkout.prepare(log)
    machine = Machine.rehearsal() if args.rehearse else Machine.gpu()
    machine = dataclasses.replace(machine, texts=tuple(args.text), folder=args.out)

    # First and always, so that the figures say what they were measured on.
    found = processes.run(plan.MACHINE, machine, log, plan.MACHINE.seconds)
    if found.outcome != "ok":
        sys.exit(f"Nothing was run: {found.detail}\n--rehearse needs no GPU. The log is {log}")
    try:
        record.put(found)
    except ValueError as error:
        sys.exit(f"Nothing was run: {error}")

    results = [found]
    for row in rows:
        if row != plan.MACHINE:
            left = deadline - time.monotonic()
            results.append(processes.run(row, machine, log, left) if left > 0 else Result.of(row, "no time"))
            record.put(results[-1])
            print(f"{results[-1].seconds:4.0f} s  {results[-1]}", flush=True)
    print(f"\n{record.report(results)}\nThe results and the log are in {args.out}")
    sys.exit(any(result.outcome == "failed" for result in results))


if __name__ == "__main__":
    main()
