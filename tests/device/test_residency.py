"""`resident_bytes`, `placement="auto"`, and emptying the device between phases."""

import gc
import io
import re

import pytest
import torch

import leanadam
from support.on_device import MIB, give_gradients_late, params_on, train_late
from support.training import assert_same, params_of, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:leanadam could not pin", "ignore:torch_npu's fused")

SHAPES = [(128, 256), (256, 256), (64, 256), (33,), (0, 5)]  # 256, 512 and 128 KiB of fp32 state
KIB = 1024


def build(device, **options):
    return leanadam.AdamW(params_on(device, shapes=SHAPES), **{"backend": "torch", "weights": "stochastic"} | options)


def through_backward(optimizer, step):
    params = params_of(optimizer)
    grads = [param.grad for param in params]
    for param in params:
        param.grad = None
    torch.autograd.backward(params, grads)


def train(optimizer, steps, first=0):
    return train_late(optimizer, steps, first, through_backward)


def resident(optimizer):
    return [each.device_bytes > 0 for each in optimizer.memory().tensors[:3]]


def allocated(device):
    gc.collect(1)
    return torch.get_device_module(device).memory_allocated()


def link_bytes(simulator):
    return simulator.METER.uploaded + simulator.METER.downloaded


@pytest.mark.parametrize("gradients", ["keep", "offload", "release"])
@pytest.mark.parametrize(
    ("limit", "expected"), [(0, [False] * 3), (400 * KIB, [True, False, True]), (MIB, [True] * 3)], ids=str
)
def test_resident_bytes_keeps_what_fits_and_changes_no_bit(device, gradients, limit, expected):
    optimizer = build(device, placement="swap", resident_bytes=limit, gradients=gradients)
    forecast = optimizer.memory()
    report = train(optimizer, 2).memory()
    assert resident(optimizer) == expected
    assert (forecast.tensors, forecast.device_bytes) == (report.tensors, report.device_bytes)
    assert report.device_bytes - report.device_buffer_bytes <= limit
    assert optimizer.traffic().to_host_bytes >= 2 * sum(each.host_bytes - 8 for each in report.tensors)
    assert_same(snapshot(optimizer), snapshot(train(build(device), 2)))


def test_resident_bytes_holds_through_late_parameters_edits_and_a_load(device):
    optimizer = build(device, placement="swap", resident_bytes=600 * KIB)
    first = params_of(optimizer)[0]
    train_late(optimizer, 1, before_step=lambda *_: setattr(first, "grad", None))
    assert resident(train(optimizer, 1)) == [False, True, False]
    optimizer.state[params_of(optimizer)[1]]["exp_avg"] = torch.zeros(256, 256, device=device)
    assert resident(train(optimizer, 1)) == [False, True, False]
    optimizer.load_state_dict(snapshot(optimizer))
    assert resident(optimizer) == [True, False, True]


class Crowded:
    """A device with `room` beside the parameters, and passes whose activations take some of it."""

    def __init__(self, device, simulator, room, **options):
        self.device, self.meter, self.steps = device, simulator.METER, 0
        params = params_on(device, shapes=[(64, 256)] * 8)
        self.optimizer = leanadam.AdamW(params, placement="auto", buffer_bytes=MIB, backend="torch", **options)
        self.meter.limit = allocated(device) + 8 * MIB + room
        simulator.MODULE.reset_peak_memory_stats()

    def step(self, activations=0):
        torch.empty(8 * MIB + activations, dtype=torch.uint8, device=self.device)
        train(self.optimizer, 1, self.steps)
        self.steps += 1
        return sum(each.device_bytes for each in self.optimizer.memory().tensors) // (128 * KIB)


@pytest.mark.parametrize("gradients", ["keep", "offload", "release"])
def test_auto_keeps_what_the_peak_leaves_room_for_and_gives_it_up_when_the_peak_grows(
    device, simulator, caplog, gradients
):
    run = Crowded(device, simulator, 2 * MIB + 256 * KIB, gradients=gradients)  # 80% of it, less the buffers: 6 tensors
    assert [run.step(), run.step(), run.step(100 * KIB)] == [6, 6, 6]
    assert [run.step(600 * KIB), run.step(), run.step(600 * KIB)] == [2, 2, 2]
    said = [int(re.search(r"resident_bytes=(\d+)", each.message)[1]) for each in caplog.records]
    assert said == [6 * 128 * KIB, 2 * 128 * KIB]
    simulator.METER.limit = 2**33
    expected = train(leanadam.AdamW(params_on(device, shapes=[(64, 256)] * 8), backend="torch"), 6)
    assert_same(snapshot(run.optimizer), snapshot(expected))


def test_auto_gives_way_to_another_process_and_after_a_pass_has_run_out_of_memory(device, simulator):
    run = Crowded(device, simulator, 4 * MIB)
    assert run.step() == 8
    assert run.optimizer.traffic().to_host_bytes == 0
    with pytest.raises(torch.OutOfMemoryError):
        run.step(3 * MIB + 256 * KIB)
    run.optimizer.zero_grad()
    assert run.step() == 4
    simulator.METER.limit -= 2 * MIB + 512 * KIB
    assert run.step() == 1


def test_auto_ignores_the_peak_of_a_phase_for_which_the_state_was_offloaded(device, simulator):
    run = Crowded(device, simulator, 4 * MIB)
    run.step()
    run.optimizer.offload_states()
    torch.empty(12 * MIB, dtype=torch.uint8, device=device)
    assert run.step() == 8


def test_auto_looks_again_after_a_load(device, simulator):
    run = Crowded(device, simulator, 2 * MIB + 256 * KIB)
    train(run.optimizer, 1)  # with no activations, as a loader's step for a template
    run.optimizer.load_state_dict(snapshot(run.optimizer))
    assert run.optimizer.memory().device_bytes == 0
    assert run.step() == 6


def test_auto_keeps_everything_on_a_device_that_tells_nothing(device, simulator, monkeypatch, caplog):
    monkeypatch.delattr(simulator.MODULE, "mem_get_info")
    assert resident(train(build(device, placement="auto"), 2)) == [True] * 3
    assert "doesn't say" in caplog.text


OFFLOADED = [
    {"state": "fp32", "weights": "exact"},
    {"state": "int8", "weights": "kahan", "max_grad_norm": 0.5},
    {"state": "lossless"},
    {"state": "int8", "gradients": "release"},
    {"state": "int4", "gradients": "offload", "max_grad_norm": 0.5},
    {"placement": "swap", "state_keys": ["exp_avg"]},
    {"placement": "swap", "resident_bytes": 400 * KIB, "gradients": "release"},
    {"placement": "auto"},
    {"placement": "cpu", "gradients": "offload"},
]


@pytest.mark.parametrize("options", OFFLOADED, ids=lambda options: "-".join(map(str, options.values())))
def test_offloading_frees_every_byte_and_training_goes_on_alike(device, request, options):
    steps = 2 if request.config.getoption("full") else 1
    expected = snapshot(train(build(device, **options), steps + 1))
    gc.collect()
    optimizer = build(device, **options)
    before = allocated(device)
    for step in range(steps):
        held = train(optimizer, 1, first=step).memory()
        optimizer.offload_states()
        assert (allocated(device), optimizer.memory().device_bytes) == (before, 0)
        optimizer.reload_states()
        assert optimizer.memory().tensors == held.tensors
    optimizer.offload_states()
    optimizer.offload_states()
    assert allocated(device) == before
    assert_same(snapshot(train(optimizer, 1, first=steps)), expected)


def test_offloading_frees_the_kernels_tables(gpu):
    optimizer = build(gpu, state="int8", backend="auto", max_grad_norm=0.5)
    before = allocated(gpu)
    train(optimizer, 2).offload_states()
    assert allocated(gpu) == before
    expected = train(build(gpu, state="int8", backend="auto", max_grad_norm=0.5), 3)
    assert_same(snapshot(train(optimizer, 1, first=2)), snapshot(expected))


def test_offloading_between_micro_batches_keeps_their_sum(device):
    runs = [build(device, gradients="offload", max_grad_norm=0.5) for _ in range(2)]
    for optimizer in runs:
        before = allocated(device)
        for step in range(3):
            passed = params_of(optimizer)
            torch.autograd.backward(passed, [torch.full_like(param, step + 0.5) for param in passed])
            if optimizer is runs[0]:
                optimizer.offload_states()
                assert allocated(device) == before
        optimizer.step()
    assert_same(*map(snapshot, runs))


def test_the_pinned_buffers_are_reused_unless_a_state_dict_holds_them(device, simulator):
    def addresses(checkpoint):
        return {
            entry[key].data_ptr()
            for entry in list(checkpoint["state"].values())[:3]
            for key in ("exp_avg", "exp_avg_sq")
        }

    optimizer = train(build(device), 1)
    optimizer.offload_states()
    first = addresses(optimizer.state_dict())
    assert train(optimizer, 1).memory().host_buffer_bytes == optimizer.memory().device_bytes
    optimizer.offload_states()
    held, values = optimizer.state_dict(), snapshot(optimizer)["state"]
    assert addresses(held) == first
    assert simulator.is_pinned(held["state"][0]["exp_avg"])
    train(optimizer, 1).offload_states()
    assert addresses(optimizer.state_dict()).isdisjoint(first)
    assert_same(held["state"], values)


def move_as_verl_does(optimizer, device="cpu"):
    for entry in optimizer.state.values():
        for key, value in entry.items():
            if isinstance(value, torch.Tensor):
                entry[key] = value.to(device)


@pytest.mark.parametrize("state", ["fp32", "int8"])
@pytest.mark.parametrize("move", [leanadam.AdamW.offload_states, move_as_verl_does])
def test_reading_state_that_has_left_the_device_moves_nothing(device, simulator, state, move):
    optimizer, expected = (train(build(device, state=state), 1) for _ in range(2))
    move(optimizer)
    before = allocated(device), link_bytes(simulator)
    torch.save(optimizer.state_dict(), io.BytesIO())
    optimizer.torch_state_dict()
    assert optimizer.memory().device_bytes == 0
    assert (allocated(device), link_bytes(simulator)) == before
    assert_same(*([each.cpu() for each in run.moments(params_of(run)[0])] for run in (optimizer, expected)))
    assert (allocated(device), optimizer.memory().device_bytes) == (before[0], 0)
    assert_same(*(snapshot(train(run, 1, first=1)) for run in (optimizer, expected)))


@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_offloaded_state_takes_loads_edits_and_a_trainers_own_moves(device, state):
    runs = [train(build(device, state=state, weights="kahan"), 1) for _ in range(2)]
    checkpoint = snapshot(runs[0])
    for optimizer in runs:
        offload = optimizer.offload_states if optimizer is runs[0] else lambda: None
        train(optimizer, 1, first=1).state[params_of(optimizer)[2]].clear()  # which leaves its extra bits
        move_as_verl_does(optimizer)
        offload()
        train(optimizer, 1, first=2)
        offload()
        optimizer.load_state_dict(checkpoint)
        optimizer.state[params_of(optimizer)[0]]["exp_avg"].mul_(0.5)
        assert (optimizer.memory().device_bytes == 0) == (optimizer is runs[0])
        train(optimizer, 1, first=3)
    assert_same(*map(snapshot, runs))


def test_a_reload_that_runs_out_of_memory_loses_nothing(device, simulator):
    optimizer, expected = (train(build(device), 1) for _ in range(2))
    optimizer.offload_states()
    give_gradients_late(params_of(optimizer), 1)
    simulator.METER.limit = allocated(device) + 400 * KIB
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    simulator.METER.limit = 2**33
    assert_same(snapshot(optimizer), snapshot(expected))
    assert_same(*(snapshot(train(run, 1, first=1)) for run in (optimizer, expected)))
