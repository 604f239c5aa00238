"""`AdamWFactored`'s factors, which all tiles share, under each placement and gradient mode."""

import pytest
import torch

import leanadam
from support.interrupts import assert_each_is_of_one_step, failing_launch
from support.on_device import MIB, give_gradients_late, on_host, params_on, through_backward, train_late
from support.training import assert_same, params_of

SHAPES = ((2, 300, 301), (40, 136), (40, 130))


def build(device, **options):
    return leanadam.AdamWFactored(params_on(device, shapes=SHAPES), weights="exact", **options)


@pytest.mark.parametrize(
    ("placement", "gradients"),
    [("swap", "keep"), ("cpu", "keep"), ("disk", "offload"), ("swap", "offload"), ("swap", "release")],
)
def test_placements_and_gradient_modes_change_no_bit(simulator, device, tmp_path, monkeypatch, placement, gradients):
    monkeypatch.setattr("leanadam.formats.factors.exact_sqrt", torch.sqrt)  # the simulation's is not correctly rounded
    options = {"placement": placement, "gradients": gradients, "buffer_bytes": MIB}
    options |= {"offload_dir": tmp_path} if placement == "disk" else {}
    assert_same(through_backward(build(device, **options)), through_backward(build(device)))


def test_a_swap_leaves_the_factors_on_the_device_until_they_are_offloaded(device):
    optimizer = train_late(build(device, placement="swap"), 1)
    assert optimizer.memory().tensors[0].device_bytes == 4 * 2 * (300 + 301 + 1)
    optimizer.offload_states()
    assert optimizer.memory().device_bytes == 0
    assert_same(on_host(train_late(optimizer, 1, 1)), on_host(train_late(build(device, placement="swap"), 2)))


@pytest.mark.parametrize("placement", ["swap", "cpu"])
def test_a_failure_between_tiles_leaves_each_parameter_whole(simulator, device, placement):
    def before_a_step():
        optimizer = train_late(build(device, placement=placement, buffer_bytes=MIB), 1)
        give_gradients_late(params_of(optimizer), 1)
        return optimizer

    reference = before_a_step()
    before, _, after, counts = on_host(reference), reference.step(), on_host(reference), []
    for launches in (0, 1):
        optimizer = before_a_step()
        with failing_launch(after=launches), pytest.raises(torch.OutOfMemoryError):
            optimizer.step()
        counts.append(assert_each_is_of_one_step(optimizer, before, after))
    assert counts == [0, 1]
