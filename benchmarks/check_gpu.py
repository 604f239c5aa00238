"""Runs the device tests and the GPU benchmark from a checkout: `python benchmarks/check_gpu.py`.

It needs torch, Triton and pytest, and no network or install. The CPU kernel, which `placement="cpu"` uses, is compiled
into a temporary folder unless leanadam is installed.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_TEST_SECONDS, _ALL_SECONDS = 270, 460


def copy_with_kernel(folder: Path) -> None:
    """For this processor alone, and so under the baseline's name."""
    shutil.copytree(ROOT / "core/leanadam", folder / "leanadam")
    flags = (
        "-std=c++20 -O3 -w -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math -shared -fPIC -pthread"
    )
    sources = ["-DLEANADAM_KERNEL=baseline_kernel", f"-I{sysconfig.get_path('include')}", "kernel.cpp", "module.cpp"]
    command = [os.environ.get("CXX", "c++"), *flags.split(), *sources, "-o", str(folder / "leanadam/_native.so")]
    if not shutil.which(command[0]) or subprocess.call(command, cwd=ROOT / "core/csrc"):
        print("The CPU kernel could not be compiled, so the tests of placement='cpu' and 'disk' will fail.")


def run(arguments: list[str], environment: dict[str, str], seconds: float) -> bool:
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"{' '.join(arguments[:2])} is being stopped, after {seconds:.0f} seconds.")
            process.send_signal(signal.SIGINT)  # on which both report what they have
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(8)
            process.kill()
            return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny tensors on the CPU, to check this script itself")
    rehearse, start = parser.parse_args().rehearse, time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        if not importlib.util.find_spec("leanadam"):
            copy_with_kernel(Path(folder))
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([folder, str(ROOT / "integrations")])}
        tests = ["tests/backends/test_triton.py", "tests/device"]
        if not importlib.util.find_spec("lightning"):
            tests.append("--ignore=tests/device/test_lightning.py")
        if rehearse:
            environment["TRITON_INTERPRET"], tests = "1", [tests[0], "-k", "sums"]
        else:
            environment["LEANADAM_TEST_DEVICE"] = "real"
        passed = run(["-m", "pytest", "-q", "-p", "no:cacheprovider", *tests], environment, _TEST_SECONDS)
        left = _ALL_SECONDS - (time.monotonic() - start)
        options = ["--rehearse"] if rehearse else ["--seconds", str(left - 70)]
        measured = run(["-m", "benchmarks.gpu", *options], environment, left)
    sys.exit(0 if passed and measured else 1)


if __name__ == "__main__":
    main()
