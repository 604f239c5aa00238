import sys

import pytest

from support.training import ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_family_compiles_with_no_spill_no_fp64_and_wide_accesses(target):
    assert "compilations" in run_python("-m", "benchmarks.compiled_kernels", "--targets", target, TRITON_INTERPRET="0")


def test_the_gpu_command_rehearses_on_the_cpu():
    output = run_python(ROOT / "benchmarks/check_gpu.py", "--rehearse")
    assert " passed" in output
    rows = {line.split(" | ")[0][2:]: line for line in output.splitlines() if line.startswith("| ")}
    assert {"torch's fused AdamW", "int8", "int4", "swap, int8", "cpu, int8", "bitsandbytes 8-bit"} < set(rows)
    assert "failed" not in "".join(rows.values())
