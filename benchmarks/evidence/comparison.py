"""The runs of one comparison: which are still wanted, the file of those that have ended, and their tables."""

from __future__ import annotations

import json
import multiprocessing
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import torch

from benchmarks import paired
from benchmarks.evidence.contenders import CONTENDERS, FIRST_RATES, REFERENCE
from benchmarks.evidence.run import Job, Run
from benchmarks.results import environment

_MOST_DOUBLINGS = 4  # from a rule's first rate, either way


class Comparison:
    def __init__(self, path: Path, setup: dict[str, Any]) -> None:
        self.path, self.setup = path, setup
        self.results: dict[Run, dict[str, Any]] = {}

    @staticmethod
    def read(path: Path) -> Comparison:
        try:
            saved = json.loads(path.read_text())
            comparison = Comparison(path, saved["setup"])
            comparison.results = {Run(*map(each.pop, Run._fields)): each for each in saved["runs"]}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not what this benchmark writes ({error!r})") from error
        return comparison

    @staticmethod
    def open(path: Path, job: Job) -> Comparison:
        """To add to."""
        path.parent.mkdir(parents=True, exist_ok=True)
        setup = job.describe()
        comparison = Comparison.read(path) if path.exists() else Comparison(path, setup)
        if changed := [key for key in setup if setup[key] != comparison.setup.get(key)]:
            raise ValueError(
                f"the runs in {path} differ from these in {', '.join(changed)}: delete it, or change --out"
            )
        return comparison

    def probes(self, rule: str) -> dict[float, float]:
        """The loss at each rate that has been tried."""
        own = (run for run in self.results if run.seed is None and CONTENDERS[run.optimizer].rule == rule)
        return {run.rate: self.results[run]["loss"] for run in sorted(own, key=lambda run: run.rate)}

    def rate(self, rule: str) -> float:
        """The best so far."""
        probes = self.probes(rule)
        return min(probes, key=probes.__getitem__, default=FIRST_RATES[rule])

    def wanted(self, names: Sequence[str], seeds: int) -> list[Run]:
        """The most urgent first. A rule's rate is settled once half of it and twice it have both done worse."""
        probes: list[Run] = []
        for rule in dict.fromkeys(CONTENDERS[name].rule for name in names):
            leader = next(name for name, each in CONTENDERS.items() if each.rule == rule)
            allowed = [FIRST_RATES[rule] * 2.0**power for power in range(-_MOST_DOUBLINGS, _MOST_DOUBLINGS + 1)]
            around = (self.rate(rule) * factor for factor in (1, 2, 0.5))
            probes += [Run(leader, rate, None) for rate in around if rate in allowed and rate not in self.probes(rule)][
                :1
            ]
        unsettled = {CONTENDERS[run.optimizer].rule for run in probes}
        runs = [
            Run(name, self.rate(CONTENDERS[name].rule), seed)
            for seed in range(seeds)
            for name in sorted(names, key=lambda name: not CONTENDERS[name].is_slow)
            if CONTENDERS[name].rule not in unsettled
        ]
        return [run for run in probes + runs if run not in self.results]

    def finish(self, job: Job, names: Sequence[str], seeds: int, workers: int = 1) -> None:
        """A run has one thread, so that its result is the same with any number of workers."""
        if workers == 1:
            torch.set_num_threads(1)
            while wanted := self.wanted(names, seeds):
                self._put(wanted[0], job.train(wanted[0]))
            return
        running: dict[futures.Future[dict[str, Any]], Run] = {}
        context = multiprocessing.get_context("spawn")
        with futures.ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
            while wanted := self.wanted(names, seeds):
                for run in [run for run in wanted if run not in running.values()][: workers - len(running)]:
                    running[pool.submit(job.train, run)] = run
                for ended in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                    self._put(running.pop(ended), ended.result())

    def _put(self, run: Run, result: dict[str, Any]) -> None:
        self.results[run] = result
        runs = [each._asdict() | own for each, own in self.results.items()]
        draft = self.path.with_suffix(".part")
        saved = {"environment": environment() | {"threads": 1}, "setup": self.setup, "runs": runs}
        draft.write_text(json.dumps(saved, indent=1) + "\n")
        draft.replace(self.path)
        label = "probe" if run.seed is None else f"seed {run.seed}"
        print(
            f"{result['seconds']:5.0f} s  {run.optimizer}, rate {run.rate:g}, {label}: {result['loss']:.4f}", flush=True
        )

    def rows(self) -> list[dict[str, Any]]:
        """Of the contenders that have run with every seed of the reference."""
        seeds = sorted(run.seed for run in self.results if run.optimizer == REFERENCE and run.seed is not None)
        runs = {name: [Run(name, self.rate(each.rule), seed) for seed in seeds] for name, each in CONTENDERS.items()}
        ended = {
            name: [self.results[run] for run in own] for name, own in runs.items() if set(own) <= set(self.results)
        }
        losses = {name: [each["loss"] for each in own] for name, own in ended.items()}
        return [
            row | {"rate": runs[name][0].rate, "bytes a parameter": own[0]["bytes a parameter"], "losses": losses[name]}
            for row, (name, own) in zip(paired.rows_of(losses), ended.items(), strict=True)
        ]

    def table(self) -> list[dict[str, Any]]:
        return [
            {
                "optimizer": row["optimizer"],
                "bytes a parameter": f"{row['bytes a parameter']:.2f}",
                "rate": f"{row['rate']:g}",
                "held-out loss": f"{row['loss']:.3f} ({min(row['losses']):.3f} to {max(row['losses']):.3f})",
                "excess loss": "" if row["optimizer"] == REFERENCE else paired.excess_of(row),
            }
            for row in self.rows()
        ]

    def table_of_probes(self) -> list[dict[str, Any]]:
        """The chosen rate's loss is bold."""
        rates = sorted({run.rate for run in self.results})
        return [
            {"rate": f"{rate:g}"} | {rule: self._probe_cell(rule, rate) for rule in FIRST_RATES if self.probes(rule)}
            for rate in rates
        ]

    def _probe_cell(self, rule: str, rate: float) -> str:
        bold = "**" * (rate == self.rate(rule))
        return f"{bold}{self.probes(rule)[rate]:.3f}{bold}" if rate in self.probes(rule) else ""

    def caption(self) -> str:
        setup, tokens = self.setup, self.setup["batch"] * self.setup["sequence"]
        return (
            f"{setup['parameters'] / 1e6:.3g}M parameters, {setup['steps']:,} steps of {tokens:,} tokens,"
            f" {setup['epochs']} epochs, {len(self.rows()[0]['losses'])} seeds"
        )
