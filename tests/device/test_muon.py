"""Muon's two passes under each placement and gradient mode."""

import itertools

import pytest
import torch

import leanadam
from support.interrupts import assert_each_is_of_one_step, failing_launch
from support.on_device import MIB, give_gradients_late, on_host, params_on, through_backward, train_late
from support.training import assert_same, params_of

pytestmark = pytest.mark.filterwarnings("ignore:torch_npu's fused")

SHAPES = ((600, 301), (40, 130), (40, 130), (0, 5), (33,))


def build(device, shapes=SHAPES, **options):
    *matrices, vector = params_on(device, shapes=shapes)
    groups = [{"params": matrices}, {"params": [vector], "rule": "adam"}]
    return leanadam.Muon8bit(groups, **{"weights": "exact", "ns_steps": 1} | options)


@pytest.mark.parametrize(
    ("placement", "gradients"),
    [
        ("cpu", "keep"),
        ("swap", "release"),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in itertools.product(["swap", "disk"], ["keep", "offload"])
        ),
    ],
)
def test_placements_and_gradient_modes_change_no_bit(simulator, device, tmp_path, placement, gradients):
    options = {"placement": placement, "gradients": gradients, "buffer_bytes": MIB}
    options |= {"offload_dir": tmp_path} if placement == "disk" else {}
    outcomes = [through_backward(build(device, **each)) for each in (options, {})]
    for outcome in outcomes:  # AdamW's root differs between the host and the device
        del outcome["weights"][-1], outcome["state"][len(SHAPES) - 1]
    assert_same(*outcomes)


def test_a_swap_brings_the_momentum_twice_and_takes_it_back_once(device):
    optimizer = train_late(build(device, placement="swap", buffer_bytes=MIB, weights="stochastic"), 2)
    before, size = optimizer.traffic(), sum(each.host_bytes - 8 for each in optimizer.memory().tensors)
    after = train_late(optimizer, 1, 2).traffic()
    assert after.to_host_bytes - before.to_host_bytes == size
    assert after.to_device_bytes - before.to_device_bytes == pytest.approx(2 * size, rel=0.01)


@pytest.mark.parametrize("placement", ["swap", "cpu"])
def test_a_failure_in_either_pass_leaves_each_parameter_whole(simulator, device, placement):
    def before_a_step():
        optimizer = train_late(build(device, placement=placement, buffer_bytes=MIB), 1)
        give_gradients_late(params_of(optimizer), 1)
        return optimizer

    reference = before_a_step()
    before, _, after, counts = on_host(reference), reference.step(), on_host(reference), set()
    for launches in (1, 3, 5):
        optimizer = before_a_step()
        with failing_launch(after=launches), pytest.raises(torch.OutOfMemoryError):
            optimizer.step()
        counts.add(assert_each_is_of_one_step(optimizer, before, after))
    assert counts > {0}
