"""The monitor on an accelerator: the same figures as on the CPU, and no wait of its own."""

import pytest
import torch

import leanadam
from support.on_device import MIB, params_on
from support.training import gradient, params_of
from support.waits import counting_waits

pytestmark = pytest.mark.filterwarnings("ignore:leanadam skipped a step", "ignore:torch_npu's fused")

SHAPES = ((16, 304), (33,))


def build(device, monitor=True, dtype=torch.bfloat16, **options):
    return leanadam.AdamW8bit(params_on(device, dtype, SHAPES), monitor=monitor, **options)


def train(optimizer, steps, spoiled=None):
    """Returns how often the host waited in the last step."""
    params = params_of(optimizer)
    for step in steps:
        scale = torch.inf if step == spoiled else 1
        grads = [(gradient(p.shape, i, step) * scale).to(p.dtype).to(p.device) for i, p in enumerate(params)]
        with counting_waits() as waits:
            sum((param * grad).sum() for param, grad in zip(params, grads, strict=True)).backward()
            optimizer.step()
        optimizer.zero_grad()
    return len(waits)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.full),
        {"placement": "swap", "buffer_bytes": MIB, "gradients": "release"},
        {"placement": "cpu", "cpu_threads": 1},
        {"gradients": "offload", "max_grad_norm": 0.5},
    ],
    ids=str,
)
def test_the_figures_are_the_cpus_and_take_no_wait(device, options):
    options = {"weights": "residual", **options}
    optimizer, on_cpu = build(device, **options), build("cpu", **options)
    assert train(optimizer, range(3)) == train(build(device, False, **options), range(3))
    train(on_cpu, range(3))
    assert optimizer.health().metrics() == pytest.approx(on_cpu.health().metrics(), rel=1e-3)
    assert optimizer.health().step_error > 0


def test_it_follows_steps_that_the_device_counts_and_skips(gpu):
    optimizer, on_cpu = (build(each, dtype=torch.float32, max_grad_norm=0.5) for each in (gpu, "cpu"))
    assert train(optimizer, range(4), spoiled=1) == 0
    train(on_cpu, range(4), spoiled=1)
    assert optimizer.health().metrics() == pytest.approx(on_cpu.health().metrics(), rel=1e-3)
    optimizer.offload_states()
    assert (optimizer.health().skipped_steps, optimizer.health().monitored_steps) == (1, 3)


def test_it_leaves_the_device_with_the_state_and_goes_on_afterwards(device):
    optimizer, unmoved = build(device), build(device)
    train(optimizer, range(2))
    held = optimizer.memory()
    optimizer.offload_states()
    assert optimizer.memory().device_bytes == 0 < held.device_buffer_bytes
    train(optimizer, [2])
    train(unmoved, range(3))
    assert optimizer.health() == unmoved.health()
