"""The command for a borrowed GPU, rehearsed. Its `training` section is the main job, on the compiled kernels."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

if sys.platform != "linux":
    pytest.skip("Triton is made for Linux", allow_module_level=True)

from benchmarks import check_gpu, llama, publish
from benchmarks.gpu import environment, plan, processes
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.record import Record, Result
from support.training import ROOT, run_python

NO_GPU = Machine(is_real=False, device="cpu", backend="triton")
ROWS = {row.title: row for row in plan.ROWS}


def test_a_rehearsal_runs_every_section_and_the_main_job(tmp_path):
    """One test, so that the rehearsal runs once however the tests are spread over processes."""
    options = ("--rehearse", "--out", tmp_path, "--seconds", 850, "--text", ROOT / "LICENSE")
    output = run_python(ROOT / "benchmarks/check_gpu.py", *options)
    results = Record.read(tmp_path / "results.json").results
    assert {title.partition(":")[0] for title in results} == set(plan.SECTIONS)
    for title, result in results.items():
        may_be_missing = "FlashOptim" in title or title.endswith("check")
        assert result.outcome == "ok" or (may_be_missing and result.outcome == "missing"), str(result)
    assert "| 1B | FlashOptim | missing |" in output
    assert 2 < float(results["evidence: 124M"].figures["int8"]["bytes a parameter"]) < 2.2  # a toy has short rows
    assert {"kernels: 1B, bitsandbytes 8-bit", "kernels: 1B, torchao 8-bit", "offload: 8B, swap, release"} < set(
        results
    )

    for loop in ("HF Trainer", "plain loop"):
        job = results[f"training: {loop}"].figures
        assert job["Triton launches"] >= job["steps"] >= job["clipped steps"] > 0
        assert job["loss"][1] < job["loss"][0] - 1.5
        assert job["resumes exactly"] == "yes"
        assert job["largest gap to native's loss"] < 0.01


def test_the_models_have_llamas_sizes():
    counts = {name: sum(each.numel() for each in llama.Llama(size).parameters()) for name, size in llama.SIZES.items()}
    assert counts == {"1B": 1_235_814_400, "8B": 8_030_261_248}


def run_out_of_memory():
    raise torch.OutOfMemoryError("full")


@pytest.mark.parametrize(
    ("mishap", "limit", "seconds_left", "outcome", "detail"),
    [
        (lambda: 1 / 0, 60, 60, "failed", "ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 60, 60, "failed", "died with status -9"),
        (run_out_of_memory, 60, 60, "out of memory", "full"),
        (lambda: time.sleep(600), 2, 60, "failed", "stopped"),
        (lambda: time.sleep(600), 60, 2, "no time", "stopped"),
    ],
    ids=["raises", "crashes", "out of memory", "hangs", "no time"],
)
def test_a_row_that_ends_badly_keeps_its_figures(tmp_path, monkeypatch, mishap, limit, seconds_left, outcome, detail):
    def measure(machine, what):
        yield {"early": 1}
        yield {"late": mishap()}

    monkeypatch.setattr(environment, "bandwidths", measure)
    row = ROWS["environment: bandwidths"]._replace(seconds=limit)
    result = processes.run(row, NO_GPU, tmp_path / "log", seconds_left)
    assert (result.outcome, result.figures) == (outcome, {"early": 1})
    assert detail in result.detail


def test_errors_that_the_sanitizer_finds_fail_the_row_though_the_tests_pass(tmp_path, monkeypatch):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(
        """#!/bin/sh
        for word; do
            case $word in --junitxml=*) echo '<suite><testcase name="a"/></suite>' > "${word#*=}";; esac
            [ "$previous" = --error-exitcode ] && status=$word
            previous=$word
        done
        exit $status"""
    )
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    result = processes.run(ROWS["tests: memcheck"], NO_GPU, tmp_path / "log", 60)
    assert (result.outcome, result.figures["passed"]) == ("failed", 1)
    assert "compute-sanitizer reported errors" in result.detail


def write_run(folder, gpu, outcomes, is_rehearsal=False):
    machine = Result.of(plan.MACHINE, "ok")
    machine.figures["GPU"] = gpu
    results = [Result.of(ROWS[title], outcome) for title, outcome in outcomes.items()]
    for result in results:
        result.figures, result.detail = {"step ms": 4.25} if result.outcome == "ok" else {}, "/a/private/path"
    Record.open(folder, is_rehearsal).put(machine, *results)
    return folder


def test_resuming_runs_what_there_was_no_time_for(tmp_path):
    write_run(tmp_path, "A", {"tests: plain": "ok", "tests: memcheck": "missing", "tests: with delays": "no time"})
    _, rows, _ = check_gpu.parse_arguments(["--only", "tests", "--resume", "--out", str(tmp_path)])
    assert [row.title for row in rows] == ["tests: with delays", "tests: racecheck"]


def test_runs_become_the_docs_tables_but_never_a_rehearsal_or_a_second_gpu(tmp_path, monkeypatch, capsys):
    page = tmp_path / "page.md"
    page.write_text("<!-- table: gpu -->\n<!-- end -->")
    monkeypatch.setattr(publish, "PAGES", [page])
    monkeypatch.setattr(publish, "GPU", tmp_path / "gpu.json")
    first = write_run(tmp_path / "1", "A", {"kernels: 1B, int8": "ok", "kernels: 8B, int8": "failed"})
    second = write_run(tmp_path / "2", "A", {"kernels: 1B, int8": "no time", "kernels: 1B, FlashOptim": "missing"})
    publish.main(["--gpu", str(first), str(second)])
    text, kept = page.read_text(), publish.GPU.read_text()
    assert "| GPU | A |" in text
    assert "| 1B | int8 | ok | 4.25 |\n| 1B | FlashOptim | missing |  |\n| 8B | int8 | failed |  |" in text
    assert "private" not in text + kept

    (tmp_path / "results.json").write_text(json.dumps([1]))
    for folder, message in (
        (write_run(tmp_path / "3", "A", {}, is_rehearsal=True), "rehearsal"),
        (write_run(tmp_path / "4", "B", {"kernels: 8B, int8": "ok"}), "from A and B"),
        (tmp_path, "not what check_gpu.py writes"),
        (tmp_path / "nowhere", "No such file"),
    ):
        with pytest.raises(SystemExit):
            publish.main(["--gpu", str(folder)])
        assert message in capsys.readouterr().err
        assert (page.read_text(), publish.GPU.read_text()) == (text, kept)


def test_without_a_gpu_it_says_so_and_runs_nothing(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/check_gpu.py", "--out", tmp_path]
    ended = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "torch finds no GPU" in ended.stderr
    assert not (tmp_path / "results.json").exists()
