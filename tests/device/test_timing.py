"""The simulated clock, and what it shows of the scheduling. Nothing here reads a real clock."""

import pytest
import torch
from torch import nn

import leanadam
from benchmarks.offload import LLAMA_8B_SHAPES, Case, simulate
from support.simulated.clock import Clock, Rates

pytestmark = pytest.mark.usefixtures("simulator")

GB = 10**9
TWO_LAYERS = ((16384, 4096), *LLAMA_8B_SHAPES[1:19], (16384, 4096))


def seconds_for(*operations, host_bytes=0):
    """Each is a stream, a kind, its bytes, and a stream whose first operation it waits for."""
    clock = Clock(Rates(queueing_seconds=0, latency_seconds=0))
    for stream, kind, size, *after in operations:
        clock.queue(stream, dict.fromkeys(after, 1), kind, size)
    clock.work_on_host(host_bytes)
    clock.wait({stream: sum(each[0] == stream for each in operations) for stream, *_ in operations})
    return pytest.approx(clock.now)


def test_the_clock_shares_the_link_the_gpu_and_host_memory_and_honours_waits():
    assert seconds_for((0, "upload", 25 * GB), (0, "download", 25 * GB)) == 2
    assert seconds_for((0, "upload", 25 * GB), (1, "upload", 25 * GB)) == 2
    assert seconds_for((0, "upload", 47 * GB), (1, "download", 22 * GB)) == 2
    assert seconds_for((0, "upload", 25 * GB), (1, "compute", 1000 * GB)) == 1
    assert seconds_for((0, "upload", 25 * GB), (1, "compute", 1000 * GB, 0)) == 2
    assert seconds_for((0, "compute", 1000 * GB), (1, "compute", 1000 * GB)) == 2
    assert seconds_for((0, "upload", 25 * GB), host_bytes=75 * GB) == 2


@pytest.mark.parametrize(
    "mode",
    [Case("swap", "release"), Case("swap", "offload"), Case("swap", "offload", 3, clips_in_torch=True)],
    ids=str,
)
def test_a_swapped_step_waits_on_the_host_a_few_times_however_many_tensors_it_has(mode):
    few, many = (simulate(mode, [(2048, 1024)] * count)[1] for count in (4, 16))
    assert many <= few <= 10


def test_released_updates_hide_their_copies_behind_the_backward_pass():
    resident, swapped, exposed = (
        simulate(Case(*where, gpu_seconds=0.3), TWO_LAYERS)[0]
        for where in (("device", "release"), ("swap", "release"), ("swap", "keep"))
    )
    assert swapped - resident < 0.2 * (exposed - resident)


@pytest.mark.parametrize("placement", ["swap", "cpu"])
def test_the_planners_time_is_near_the_simulated_one(placement):
    case = Case(placement, "offload", gpu_seconds=0.3)
    model = nn.ParameterList(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in TWO_LAYERS)
    rows = leanadam.plan(model, "24GB", "64GB").configurations
    row = next(row for row in rows if row.options.items() <= case.options().items() and "gradients" in row.options)
    assert row.estimated_added_seconds == pytest.approx(simulate(case, TWO_LAYERS)[0] - 0.3, rel=0.15)
