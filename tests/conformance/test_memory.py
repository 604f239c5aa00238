"""Law 8: memory is what was declared."""

import sys

import pytest
import torch

import leanadam
from leanadam.formats import FORMATS
from support.training import make_params, run_python, train

SCRATCH = """
import sys, torch, leanadam
from benchmarks.memory import peak_growth

def scratch(optimizer, action, kept=True):
    growth = peak_growth(action)
    return growth - optimizer.memory().state_bytes * kept

for state, backend in zip(sys.argv[1::2], sys.argv[2::2]):
    leanadam.AdamW([torch.zeros(1, requires_grad=True)]).step()  # torch imports much on the first one
    param = torch.nn.Parameter(torch.ones(2, 12_000_000, dtype=torch.bfloat16))  # a copy in fp32 would be 96 MB
    param.grad = torch.rand(12_000_000, 2, dtype=torch.bfloat16).t() if backend == "torch" else torch.rand_like(param)
    optimizer = leanadam.AdamWScale([param], state=state, backend=backend, max_grad_norm=1, kahan_sum=True)
    other = leanadam.AdamWScale([param], state="int4", weights="exact")
    print(
        scratch(optimizer, optimizer.step),
        scratch(optimizer, lambda: optimizer.load_state_dict(optimizer.state_dict()), kept=False),
        scratch(other, lambda: other.load_state_dict(optimizer.state_dict())),
    )
"""


def held_bytes(value):
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    return sum(map(held_bytes, value)) if isinstance(value, list | tuple) else 0


def test_the_report_counts_all_that_is_held_and_was_foretold(case):
    optimizer = case.build(make_params(case.dtype))
    forecast = optimizer.memory()
    assert not optimizer.state
    report = train(optimizer, 2).memory()
    entries = optimizer.state_dict()["state"].values()  # which share the live tensors
    held = sum(held_bytes(list(entry.values())) for entry in entries)
    assert (forecast.allocated, report.allocated) == (False, True)
    assert report.state_bytes == report.device_bytes + report.host_bytes + report.disk_bytes == held
    if "lossless" in report.tensors[0].format:
        assert report.state_bytes < forecast.state_bytes
    else:
        assert report.state_bytes == forecast.state_bytes
    assert f"{report.tensors[0].format} state" in str(report)


@pytest.mark.parametrize("state", FORMATS)
def test_bytes_for_each_parameter(state):
    limits = {"fp32": 8.001, "bf16": 4.05, "fp16": 4.05, "int8": 2.05, "fp8": 2.05, "int4": 1.07}
    limits |= {"lossless": 8.1, "lossless_bf16": 4.1}
    assert (
        leanadam.AdamW(make_params(shapes=[(256, 768)]), state=state).memory().state_bytes <= limits[state] * 256 * 768
    )


@pytest.mark.parametrize("state", FORMATS)
def test_saving_copies_no_state(state):
    optimizer = train(leanadam.AdamW(make_params(), state=state), 1)
    for live, saved in zip(optimizer.state.values(), optimizer.state_dict()["state"].values(), strict=True):
        assert saved is not live
        assert saved.keys() >= live.keys() - {"marks"}
        for key in saved.keys() - {"step"}:
            if isinstance(live[key], list):
                assert [page.data_ptr() for page in saved[key]] == [page.data_ptr() for page in live[key]]
            else:
                assert saved[key] is live[key] or type(live[key]) is int


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_scratch_is_bounded_on_the_first_step_and_on_load():
    runs = ("int8", "native", "lossless", "native", "int8", "torch", "lossless", "torch")
    # Freed gaps in glibc's heap stay resident and count too, by an amount that varies. Without the heap it is slower.
    for allocator in ({}, {"MALLOC_MMAP_THRESHOLD_": "131072"}):
        output = run_python("-c", SCRATCH, *runs, **allocator)
        sizes = [int(size) for size in output.split()]
        if max(sizes) < 64e6:
            break
    assert len(sizes) == 12
    assert max(sizes) < 64e6, output
