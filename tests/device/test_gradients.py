import pytest
import torch
from torch import nn

import leanadam
from leanadam.planner.estimates import CONFIGURATIONS
from support.on_device import MIB, params_on
from support.training import assert_same, gradient, params_of, randn

pytestmark = pytest.mark.filterwarnings("ignore:leanadam could not pin", "ignore:torch_npu's fused")

PLACEMENTS = ["device", "swap", "cpu", "disk"]


def build(params, placement, folder, **options):
    budget = {"buffer_bytes": MIB} if placement != "device" or options.get("gradients") == "offload" else {}
    where = {"placement": placement, **({"offload_dir": folder} if placement == "disk" else {})}
    return leanadam.AdamW(params, **where | budget | options)


def backward(params, number):
    factors = [gradient(each.shape, index, number).to(each.dtype).to(each.device) for index, each in enumerate(params)]
    sum((param * factor).sum() for param, factor in zip(params, factors, strict=True)).backward()


def fit(optimizer, micro_batches):
    for number in range(2 * micro_batches):
        backward(params_of(optimizer), number)
        if (number + 1) % micro_batches == 0:
            optimizer.prefetch()
            optimizer.step()
            optimizer.zero_grad()
    return [param.detach().cpu() for param in params_of(optimizer)]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_offload_equals_keep_with_accumulation_and_clipping(device, tmp_path, placement):
    options = {"eps": 1e-3, "max_grad_norm": 0.5}
    kept, taken = (
        build(params_on(device, torch.float32), placement, tmp_path, gradients=mode, **options)
        for mode in ("keep", "offload")
    )
    torch.testing.assert_close(fit(taken, 4), fit(kept, 4), rtol=0, atol=1e-7)
    assert taken.grad_norm == pytest.approx(kept.grad_norm, rel=1e-5)
    assert taken.grad_norm > 0.5


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("gradients", ["offload", "release"])
def test_one_micro_batch_changes_no_bit(device, tmp_path, placement, gradients):
    runs = (build(params_on(device), placement, tmp_path, state="int8", gradients=mode) for mode in ("keep", gradients))
    assert_same(*(fit(optimizer, 1) for optimizer in runs))


@pytest.mark.parametrize("placement", PLACEMENTS[1:])
@pytest.mark.parametrize("gradients", ["offload", "release"])
def test_peak_memory_is_the_weights_two_gradients_and_the_budget(device, tmp_path, placement, gradients):
    module, budget = torch.get_device_module(device), (48 if placement == "swap" else 4) * MIB
    weights = params_on(device, torch.float32, [(1024, 1024)] * 16)
    optimizer = build(weights, placement, tmp_path, gradients=gradients, buffer_bytes=budget, state="bf16")
    hidden = randn((1, 1024), 0).to(device)
    (hidden @ weights[0].detach().requires_grad_()).sum().backward()  # a matrix library takes its workspace
    module.synchronize()
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    for weight in weights:
        hidden = (hidden @ weight).tanh()
    hidden.sum().backward()
    optimizer.step()
    assert module.max_memory_allocated() - before <= 2 * weights[0].nbytes + budget + MIB // 4
    assert budget + 2 * weights[0].nbytes < sum(weight.nbytes for weight in weights)


@pytest.mark.parametrize("index", range(len(CONFIGURATIONS)))
def test_the_planners_figures_are_those_of_memory(device, tmp_path, monkeypatch, index):
    monkeypatch.chdir(tmp_path)
    module = nn.ParameterList(params_on(device))
    planned = leanadam.plan(module, "24GB", "64GB").configurations[index]
    optimizer = leanadam.AdamW(module.parameters(), **planned.options)
    forecast = optimizer.memory()
    fit(optimizer, 1)
    for report in (forecast, optimizer.memory()):
        actual = report.device_bytes, report.host_bytes, report.disk_bytes
        assert (planned.optimizer_device_bytes, planned.optimizer_host_bytes, planned.disk_bytes) == actual
