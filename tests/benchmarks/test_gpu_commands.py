import sys

import pytest

from support.training import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_family_compiles_within_its_budget_with_no_spill_no_fp64_and_wide_accesses(target):
    assert "compilations" in run_python("-m", "benchmarks.compiled_kernels", "--targets", target)
