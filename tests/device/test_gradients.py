import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.testing._internal.distributed.fake_pg import FakeStore

import leanadam
from leanadam.planner.estimates import CONFIGURATIONS
from leanadam.tensors.shards import distribute
from support.gradient_loops import LOOPS, Run, outcome
from support.on_device import MIB, params_on
from support.training import assert_same, gradient, params_of, randn

pytestmark = pytest.mark.filterwarnings("ignore:leanadam could not pin", "ignore:torch_npu's fused")

PLACEMENTS = ["device", "swap", "cpu", "disk"]
ON_EVERY_RUN = "clip_by_norm_2", "write_through_views", "grad_scaler", "add_noise_from_a_buffer_that_is_used_again"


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


@pytest.mark.parametrize("seed", range(4))
def test_a_gradients_memory_may_be_written_again_once_the_backward_pass_has_ended(device, simulator, seed):
    """As the next replay of a CUDA graph writes it."""
    simulator.TIMELINE.random.seed(seed)
    (param,) = params_on(device, torch.float32, [(64, 64)])
    optimizer = leanadam.AdamW([param], betas=(0.0, 0.9), gradients="offload")
    static = torch.empty_like(param)

    class Replayed(torch.autograd.Function):
        forward = staticmethod(lambda context, weight: weight.sum())
        backward = staticmethod(lambda context, _: static.detach())

    for value in (1.0, 2.0, 4.0):
        static.fill_(value)
        Replayed.apply(param).backward()
    static.zero_().cpu()
    optimizer.step()
    assert optimizer.moments(param)[0].cpu().eq(7).all()


@pytest.fixture
def mesh(device, simulator):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield DeviceMesh.from_group(dist.group.WORLD, device.type)
    dist.destroy_process_group()


@pytest.mark.parametrize("gradients", ["offload", "release"])
def test_a_hook_waits_for_a_gradient_that_fsdp2_is_still_copying_to_the_host(device, mesh, gradients):
    """These are the steps of its CPUOffloadPolicy before torch 2.13."""
    module, like = (
        torch.get_device_module(device),
        DTensor.from_local(torch.zeros(8, device=device), mesh, [Replicate()]),
    )
    param = distribute(torch.zeros(8), (8,), like).requires_grad_()
    optimizer = leanadam.AdamW([param], betas=(0.0, 0.9), gradients=gradients)
    with module.stream(module.Stream()):
        arriving = torch.zeros(8).pin_memory().copy_(torch.ones(8, device=device), non_blocking=True)
        param.grad = distribute(arriving, (8,), like)
        for hook in param._post_accumulate_grad_hooks.values():
            hook(param)
    module.synchronize()
    optimizer.step()
    assert optimizer.moments(param)[0].to_local().cpu().eq(1).all()


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph", "ignore:grad and param do not obey")
def test_a_loop_gives_the_result_that_it_gives_on_the_cpu(device, request, monkeypatch, name):
    if name not in ON_EVERY_RUN and not request.config.getoption("full"):
        pytest.skip("run with --full")
    if device.type == "npu":  # two of the loops need fp64
        monkeypatch.setattr(request.getfixturevalue("simulator").METER, "is_ascend", False)
    options = {"lr": 0.01, "eps": 0.1}
    expected = outcome(name, functools.partial(torch.optim.AdamW, **options))
    actual = outcome(name, functools.partial(leanadam.AdamW, gradients="offload", **options), device)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_norms_clipping_and_unscaling_bring_no_gradient_back(device, simulator):
    params, found = params_on(device, shapes=[(300, 300)] * 4), torch.zeros((), device=device)
    optimizer = leanadam.AdamW(params, gradients="offload", placement="cpu")
    backward(params, 0)
    before = simulator.METER.uploaded
    grads = [param.grad for param in params]
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found, torch.full((), 0.5, device=device))
    for order in (2, 1, math.inf):
        nn.utils.clip_grad_norm_(params[1:], 1, order)
    grads[0].data.div_(3).norm()
    optimizer.zero_grad(set_to_none=False)
    assert simulator.METER.uploaded - before < 1000


def test_anything_else_brings_one_gradient_back_at_a_time(device):
    module, peaks = torch.get_device_module(device), []
    for count in (1, 4):
        params = params_on(device, torch.float32, [(100, 100)] * count)
        optimizer = leanadam.AdamW(params, gradients="offload")
        backward(params, 0)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        torch._foreach_clamp_max_([param.grad for param in params], 0.0)
        peaks.append(module.max_memory_allocated() - before)
        assert optimizer.param_groups[0]["params"][-1].grad.cpu().max() == 0
    assert peaks[1] < peaks[0] + params[0].nbytes


@pytest.mark.parametrize("gradients", ["offload", "release"])
def test_the_hosts_waits_do_not_grow_with_the_parameters(device, simulator, monkeypatch, gradients):
    waits, finish = [], simulator.TIMELINE.finish

    def count(number):
        params = params_on(device, shapes=[(64, 64)] * number)
        optimizer = leanadam.AdamW(params, gradients=gradients, placement="swap")
        for _ in range(3):
            waits.clear()
            for _ in range(2 if gradients == "offload" else 1):
                sum((param * param).sum() for param in params).backward()
            nn.utils.clip_grad_norm_(params, 1 if gradients == "offload" else math.inf)
            optimizer.step()
            optimizer.zero_grad()
        return len(waits)

    monkeypatch.setattr(simulator.TIMELINE, "finish", lambda needed: (waits.append(1), finish(needed)))
    assert count(2) == count(9) <= 10


@pytest.mark.parametrize("gradients", ["offload", "release"])
def test_a_warning_says_when_all_gradients_exist_before_the_first_is_taken(device, gradients):
    class Whole(torch.autograd.Function):
        """One node for the whole model, as under `torch.compile(model)`."""

        forward = staticmethod(lambda context, *weights: sum(each.sum() for each in weights))
        backward = staticmethod(lambda context, _: tuple(torch.ones(64, 64, device=device) for _ in range(9)))

    params = params_on(device, torch.float32, [(64, 64)] * 9)
    optimizer = leanadam.AdamW(params, gradients=gradients)
    with pytest.warns(RuntimeWarning, match="saves no memory"):
        Whole.apply(*params).backward()
    optimizer.step()
    Whole.apply(*params).backward()  # and a second warning would be an error


def test_a_model_that_moves_to_the_cpu_takes_its_gradients_along(device):
    run, expected = Run(functools.partial(leanadam.AdamW, gradients="offload"), device), Run(torch.optim.SGD)
    for each in (run, expected):
        each.backward()
        each.model.cpu()
    torch.testing.assert_close(*([param.grad.clone() for param in each.model] for each in (run, expected)))
