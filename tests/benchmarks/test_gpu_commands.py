import sys

import pytest

from support.training import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux")


def test_the_kernels_compile_for_every_target_within_their_budgets_with_no_spill_and_wide_accesses(request):
    extent = "sample" if request.config.getoption("full") else "few"
    assert "compilations" in run_python("-m", "benchmarks.compiled_kernels", "--extent", extent)


@pytest.mark.full
def test_a_step_of_lossless_state_at_8b_waits_at_most_100_times():
    *_, lossless = run_python("-m", "benchmarks.host_time", "--rounds", "1").splitlines()
    assert "lossless, Llama 3 8B" in lossless
    assert 0 < int(lossless.split("|")[-2]) <= 100
