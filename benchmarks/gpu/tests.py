"""The tests of the kernels and of offloading: as they are, with delayed streams, and under compute-sanitizer."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.gpu.checkout import ROOT
from benchmarks.gpu.machine import Machine, Missing, require

_KERNELS, _DEVICE = "tests/backends/test_triton.py", "tests/device"
_SANITIZER_FOUND_ERRORS = 99


def run(machine: Machine, how: str) -> Iterator[dict[str, Any]]:
    require("pytest")
    variables = {"LEANADAM_TEST_DEVICE": "real" if machine.is_real else "simulated"}
    wrapper, selection, options = [], [_KERNELS, _DEVICE], []
    if how in ("memcheck", "racecheck"):
        wrapper, selection = _sanitizer(how), [_KERNELS, f"{_DEVICE}/test_kernels.py"]
        wrapper += [] if machine.is_real else ["--require-cuda-init", "no"]
        options = ["-k", "not two_to_the_31 and not never_waits"]
        variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or an overrun would land in torch's pool, and pass
    elif how == "with delays":
        selection, options = [_DEVICE], ["--delay-streams"]
    if not (machine.is_real and importlib.util.find_spec("lightning")):
        options.append(f"--ignore={_DEVICE}/test_lightning.py")
    if not machine.is_real:
        options += ["-k", "test_kernels and swapping and int8"]
    elif not wrapper and importlib.util.find_spec("xdist"):  # most of the time goes into compiling
        options += ["-p", "xdist.plugin", "--numprocesses", str(min(len(os.sched_getaffinity(0)), 8))]

    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options += [
            "-v",
            "--tb=short",
            "--continue-on-collection-errors",
            "-p",
            "no:cacheprovider",
            f"--junitxml={report}",
        ]
        variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a borrowed machine may have any
        command = [*wrapper, sys.executable, "-u", "-m", "pytest", *selection, *options]
        status = subprocess.call(command, cwd=ROOT, env=os.environ | variables, stdin=subprocess.DEVNULL)
        if not report.exists():
            raise RuntimeError(f"pytest ended with status {status}, and wrote no report")
        cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [each.attrib["name"] for each in cases if any(part.tag in ("failure", "error") for part in each)]
    skipped = sum(each.find("skipped") is not None for each in cases)
    passed = len(cases) - len(failed) - skipped
    yield {"passed": passed, "failed": len(failed), "skipped": skipped}
    if status == _SANITIZER_FOUND_ERRORS:
        raise AssertionError("compute-sanitizer reported errors")
    if status or not passed:
        raise AssertionError(", ".join(failed) or f"pytest ended with status {status}, and {passed} tests passed")


def _sanitizer(tool: str) -> list[str]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if not (program := shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), str(toolkit)]))):
        raise Missing("compute-sanitizer")
    # Libraries probe the driver with calls that are meant to fail, which would count as errors.
    return [program, "--tool", tool, "--report-api-errors", "no", "--error-exitcode", str(_SANITIZER_FOUND_ERRORS)]
