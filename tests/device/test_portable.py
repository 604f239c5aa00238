"""The `torch` backend on the simulated Ascend: its operators, its scratch, its probe and torch_npu's fused operator."""

import sys
import types

import pytest
import torch

import leanadam
from leanadam.backends import probe
from leanadam.formats import FORMATS
from leanadam.weights import WEIGHT_MODES
from support.on_device import MIB, give_gradients_late, params_on, train_late
from support.simulated.streams import TIMELINE
from support.training import assert_same, params_of, snapshot

pytestmark = [pytest.mark.usefixtures("simulator"), pytest.mark.filterwarnings("ignore:torch_npu's fused")]

CPU = torch.device("cpu")
# Some can be joined as whole blocks, some as rows with a short block, and some as vectors of any length.
SHAPES = [(20, 256), (9, 512), (16, 300), (15, 300), (33,), (70,), (700, 7)]
KINDS = [(leanadam.AdamW, state) for state in FORMATS] + [(leanadam.Lion, state) for state in ("bf16", "int8")]
KINDS += [(leanadam.AdamWFactored, "int4")]


def on_host(optimizer):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), snapshot(optimizer))


@pytest.mark.parametrize(("factory", "state"), KINDS)
def test_checked_operators_alone_step_save_and_convert_with_the_cpus_bits(
    device, simulator, monkeypatch, factory, state
):
    number = KINDS.index((factory, state))
    dtype, modes = [torch.bfloat16, torch.float16, torch.bfloat16][number % 3], [*WEIGHT_MODES] * 3
    # The simulation's root is torch's own, which is not correctly rounded.
    monkeypatch.setattr("leanadam.rules.adam.exact_sqrt", torch.sqrt)
    monkeypatch.setattr("leanadam.formats.factors.exact_sqrt", torch.sqrt)

    def run(where):
        options = {"amsgrad": number % 2 == 0} if factory is leanadam.AdamW else {}
        optimizer = factory(
            params_on(where, dtype, SHAPES), state=state, weights=modes[number], backend="torch", **options
        )
        train_late(optimizer, 1).load_state_dict(optimizer.state_dict())
        optimizer.param_groups[0].update(state="int8", weights=modes[number + 1], block_size=64)
        return on_host(train_late(optimizer, 1, first=1))

    simulator.METER.is_strict = True
    assert_same(run(device), run(CPU))


def test_checked_operators_alone_take_norms(device, simulator):
    simulator.METER.is_strict = True
    optimizers = [
        leanadam.AdamWScale(params_on(each, torch.float32, SHAPES), max_grad_norm=0.1) for each in (device, CPU)
    ]
    torch.testing.assert_close(*(on_host(train_late(each, 1))["weights"] for each in optimizers))


@pytest.mark.parametrize(
    "operation", [lambda each: each >> 1, lambda each: each.cumsum(0), lambda each: each.byte().clamp(max=3)]
)
def test_the_simulation_refuses_other_operators(device, simulator, operation):
    simulator.METER.is_strict = True
    with pytest.raises(RuntimeError, match="Ascend"):
        operation(torch.arange(3, device=device))


def peak_of_a_step(optimizer, simulator):
    give_gradients_late(params_of(train_late(optimizer, 1)), 1)
    simulator.MODULE.reset_peak_memory_stats()
    optimizer.step()
    return simulator.METER.peak - simulator.METER.allocated


@pytest.mark.parametrize(("factory", "state"), KINDS)
def test_scratch_stays_within_what_was_declared(request, device, simulator, factory, state):
    if state not in ("fp16", "int8") and not request.config.getoption("full"):
        pytest.skip("fp16 needs the most: run with --full for the others")
    for options in [{}, {"amsgrad": True}] if factory is leanadam.AdamW else [{}]:
        params = params_on(device, torch.float16, [(80, 511)] * 2)
        optimizer = factory(params, state=state, weights="kahan", weight_decay=0.1, **options)
        declared = optimizer.memory().scratch_bytes
        assert declared / 4 < peak_of_a_step(optimizer, simulator) <= declared
        assert "scratch during a step" in str(optimizer.memory())


def test_tiles_shrink_with_the_free_memory_and_no_bit_changes(device, simulator):
    roomy, tight = (leanadam.AdamW8bit(params_on(device, shapes=[(1200, 257)])) for _ in range(2))
    assert peak_of_a_step(roomy, simulator) > 20 * MIB
    simulator.METER.limit = simulator.METER.allocated + 20 * MIB
    assert peak_of_a_step(tight, simulator) < 10 * MIB
    assert_same(on_host(tight), on_host(roomy))


def test_running_out_of_memory_in_a_launch_of_many_tensors_changes_none(device, simulator):
    optimizer = leanadam.AdamW8bit(params_on(device, shapes=[(33,), *SHAPES]))
    peak, before = peak_of_a_step(optimizer, simulator), on_host(optimizer)
    simulator.METER.limit = simulator.METER.allocated + peak - 1
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    simulator.METER.limit *= 2
    assert_same(on_host(optimizer), before)


def saturating_product(first, second):
    exact = first.double() * second
    limits = torch.iinfo(first.dtype)
    return torch.where(exact > limits.max, limits.max, torch.where(exact < limits.min, limits.min, first * second))


def missing(*_):
    raise NotImplementedError("no such kernel")


FAULTS = {
    "int64 products saturate": (torch.ops.aten.mul.Tensor, torch.int64, saturating_product),
    "int32 products saturate": (torch.ops.aten.mul.Tensor, torch.int32, saturating_product),
    "floor division truncates": (
        torch.ops.aten.floor_divide.default,
        torch.int64,
        lambda a, b: a.div(b, rounding_mode="trunc"),
    ),
    "an operator is missing": (torch.ops.aten.amin.default, torch.int32, missing),
}


@pytest.fixture
def break_operator(simulator, monkeypatch):
    monkeypatch.setattr(probe, "_passed", set())
    compute = simulator._compute

    def install(broken, dtype, replacement):
        def instead(*args, **kwargs):
            return replacement(*args)

        instead._schema, instead.namespace = broken._schema, broken.namespace
        monkeypatch.setattr(
            simulator,
            "_compute",
            lambda op, args, kwargs: compute(instead if op is broken and args[0].dtype == dtype else op, args, kwargs),
        )

    return install


@pytest.mark.parametrize("fault", FAULTS)
def test_a_device_that_computes_otherwise_is_refused_before_any_change(device, break_operator, fault):
    break_operator(*FAULTS[fault])
    optimizer = leanadam.AdamW8bit(params_on(device, shapes=[(20, 256)]))
    before = params_of(optimizer)[0].detach().cpu()
    with pytest.raises(RuntimeError, match=r"state='int8'.*doesn't work on npu.*placement='cpu'"):
        train_late(optimizer, 1)
    assert not any(optimizer.state.values())
    assert_same(params_of(optimizer)[0].detach().cpu(), before)
    train_late(leanadam.AdamW8bit(params_of(optimizer), placement="cpu"), 1)


@pytest.mark.parametrize("state", ["int8", "int4"])
def test_the_probe_allows_a_last_bit_and_runs_once(device, break_operator, state):
    break_operator(torch.ops.aten.reciprocal.default, torch.float32, lambda values: (1 / values).nextafter(values * 0))
    for probes in (True, False):
        optimizer, generator = leanadam.AdamW(params_on(device, shapes=[(20, 256)]), state=state), torch.get_rng_state()
        TIMELINE.log.clear()
        optimizer.memory()
        assert bool(TIMELINE.log) == probes
        assert torch.equal(torch.get_rng_state(), generator)


def test_a_triton_kernel_that_fails_the_probe_gives_way_to_torch(gpu, monkeypatch):
    monkeypatch.setattr(probe, "_passed", set())
    monkeypatch.setattr("leanadam.backends.triton.launch.StepLaunch.run", lambda *_: None)
    with pytest.warns(RuntimeWarning, match="triton kernel is not available.*differed from the CPU's"):
        optimizer = train_late(leanadam.AdamW8bit(params_on(gpu, shapes=[(20, 256)])), 1)
    assert optimizer.memory().tensors[0].backend == "torch"


@pytest.fixture
def fused_calls(monkeypatch):
    """A stand-in for torch_npu's operator, by the formula in its documentation. The list gets each call's outputs."""
    calls = []

    def apply_adam_w(power1, power2, lr, decay, beta1, beta2, eps, grad, largest, amsgrad, maximize, *, out):
        assert (largest, amsgrad, maximize) == (None, False, False)
        assert {each.dtype for each in (grad, *out)} == {torch.float32}
        calls.append(out)
        weights, exp_avg, exp_avg_sq = out
        exp_avg.copy_(beta1 * exp_avg + (1 - beta1) * grad)
        exp_avg_sq.copy_(beta2 * exp_avg_sq + (1 - beta2) * grad * grad)
        step = exp_avg / (1 - power1 * beta1) / ((exp_avg_sq / (1 - power2 * beta2)).sqrt() + eps)
        weights.copy_(weights - lr * step - lr * decay * weights)

    monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(npu_apply_adam_w=apply_adam_w))
    return calls


@pytest.mark.filterwarnings("ignore:leanadam could not pin")
@pytest.mark.parametrize("factory", [leanadam.AdamW, leanadam.Adam, leanadam.AdamWScale, leanadam.AdamWSwap])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fp32_state_on_ascend_goes_through_the_fused_operator(device, fused_calls, factory, dtype):
    for extra in ({}, {"max_grad_norm": 0.1, "maximize": True, "eps": 1e-4}, {"amsgrad": True}, {"lr": 0}):
        options = {"lr": 0.1, "weight_decay": 0.5, "state": "fp32", "weights": "exact", **extra}
        runs = [factory(params_on(device, dtype, [(70, 90)]), backend=each, **options) for each in ("auto", "torch")]
        runs[0].memory()  # which probes
        fused_calls.clear()
        torch.testing.assert_close(*(snapshot(train_late(run, 3))["weights"] for run in runs))
        assert len(fused_calls) == (0 if "amsgrad" in extra or "lr" in extra else 3)


def test_the_fused_operator_steps_an_fp32_tensor_in_place_and_in_one_call(device, fused_calls):
    optimizer = leanadam.AdamW(params_on(device, torch.float32, [(1100, 1000), (5,)]))
    optimizer.memory()
    fused_calls.clear()
    state = train_late(optimizer, 1).state_dict()["state"]
    live = [(param, state[row]["exp_avg"], state[row]["exp_avg_sq"]) for row, param in enumerate(params_of(optimizer))]
    assert [[each.data_ptr() for each in call] for call in fused_calls] == [
        [each.data_ptr() for each in own] for own in live
    ]
