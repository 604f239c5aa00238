"""Law 10 on a device, and edits of state that rests off it."""

import contextlib

import pytest
import torch

import leanadam
from support.interrupts import assert_each_is_of_one_step, failing_launch
from support.on_device import MIB, give_gradients_late, params_on, train_late
from support.training import assert_same, params_of, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:leanadam could not pin", "ignore:torch_npu's fused")


def built(device, placement, folder, **options):
    options |= {} if placement == "device" else {"placement": placement, "buffer_bytes": MIB}
    options |= {"offload_dir": folder} if placement == "disk" else {}
    params = params_on(device, shapes=[(900 if options["state"] == "lossless" else 450, 301), (70, 90)])
    optimizer = train_late(leanadam.AdamW(params, weights="kahan", backend="torch", **options), 1)
    give_gradients_late(params, 1)
    return optimizer


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize(
    ("placement", "state"),
    [("device", "lossless"), ("swap", "int4"), ("swap", "lossless"), ("cpu", "int8"), ("disk", "fp32")],
)
def test_a_parameter_that_was_begun_is_finished_and_training_goes_on(device, tmp_path, monkeypatch, placement, state):
    monkeypatch.setattr("leanadam.backends.reference.TorchBackend.most_elements", lambda *_: 2**17)
    monkeypatch.setattr("leanadam.rules.adam.exact_sqrt", torch.sqrt)  # so the host rounds as the simulated device does
    optimizer, stepped = (built(device, placement, tmp_path, state=state) for _ in range(2))
    before = snapshot(optimizer)
    stepped.step()
    with failing_launch(after=1), pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert assert_each_is_of_one_step(optimizer, before, snapshot(stepped)) == 1
    params_of(optimizer)[0].grad = None
    optimizer.step()
    assert_same(*(snapshot(train_late(each, 1, first=2)) for each in (optimizer, stepped)))


@pytest.mark.parametrize("room", [0, 4 * MIB])
def test_running_out_of_device_memory_tears_nothing(device, simulator, tmp_path, room):
    optimizer, stepped = (built(device, "device", tmp_path, state="int8") for _ in range(2))
    before = snapshot(optimizer)
    stepped.step()
    after, simulator.METER.limit = snapshot(stepped), simulator.METER.allocated + room
    with contextlib.suppress(torch.OutOfMemoryError):
        optimizer.step()
    assert assert_each_is_of_one_step(optimizer, before, after) < 2 or room


@pytest.mark.parametrize("state", ["fp32", "int8"])
@pytest.mark.parametrize("placement", ["swap", "cpu", "disk"])
def test_state_that_rests_off_the_device_takes_edits_as_resident_state_does(device, tmp_path, placement, state):
    runs = [built(device, each, tmp_path, state=state) for each in (placement, "device")]
    for optimizer in runs:
        first, second = params_of(optimizer)
        optimizer.state[first]["exp_avg"][:200] *= -1
        optimizer.state[first]["exp_avg_sq"] = optimizer.state[first]["exp_avg_sq"] + first.grad.float().square()
        for value in optimizer.state[second].values():
            if isinstance(value, torch.Tensor):
                value.zero_()
        optimizer.step()
    torch.testing.assert_close(*([each.cpu() for each in snapshot(run)["weights"]] for run in runs))
    assert runs[0].memory().device_bytes == runs[0].memory().device_buffer_bytes
