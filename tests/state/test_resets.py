"""State that starts afresh: however that is spelled, it keeps the weights' extra bits and gets new noise."""

from collections import defaultdict

import pytest
import torch

import leanadam
from support.entries import MOMENTS, SHAPE, built
from support.training import assert_same, snapshot, train


def each_value(change):
    def reset(optimizer, param):
        entry = optimizer.state[param]
        for key, value in list(entry.items()):
            if isinstance(value, torch.Tensor):
                entry[key] = change(value, param)

    return reset


def named(change):
    def reset(optimizer, param):
        for name in ("step", *MOMENTS):
            change(optimizer.state[param], name)

    return reset


RESETS = {
    "a new state": lambda optimizer, _: setattr(optimizer, "state", defaultdict(dict)),
    "a plain dict for the state": lambda optimizer, _: setattr(optimizer, "state", {}),
    "the entry deleted": lambda optimizer, param: optimizer.state.pop(param),
    "an empty entry": lambda optimizer, param: optimizer.state.update({param: {}}),
    "the entry cleared": lambda optimizer, param: optimizer.state[param].clear(),
    "every tensor zeroed": each_value(lambda value, _: value.zero_()),
    "every tensor times zero": each_value(lambda value, _: value * 0),
    "zeros like each": each_value(lambda value, _: torch.zeros_like(value)),
    "zeros like the parameter": each_value(lambda value, param: torch.zeros_like(param if value.ndim else value)),
    "zeroed by name": named(lambda entry, name: entry[name].zero_()),
    "filled through data": named(lambda entry, name: entry[name].data.fill_(0)),
    "zeros by name": named(lambda entry, name: entry.update({name: torch.zeros_like(entry[name])})),
    "popped by name": named(lambda entry, name: entry.pop(name, None)),
    "an empty checkpoint": lambda optimizer, _: optimizer.load_state_dict(optimizer.state_dict() | {"state": {}}),
}


@pytest.mark.parametrize("state", ["fp32", "int8", "int4", "lossless"])
@pytest.mark.parametrize("spelling", RESETS)
def test_a_reset_is_a_reset_however_it_is_spelled(spelling, state):
    optimizer, param, _ = built(state, torch.bfloat16)
    fresh = leanadam.AdamW([torch.nn.Parameter(param.detach().clone())], state=state)
    RESETS[spelling](optimizer, param)
    assert not any(moment.any() for moment in optimizer.moments(param))
    assert_same(snapshot(train(optimizer, 2, first=3)), snapshot(train(fresh, 2, first=3)))


def test_zeroing_the_floating_point_tensors_zeroes_coded_moments():
    optimizer, param, entry = built()
    for value in entry.values():
        if value.is_floating_point():
            value.zero_()
    assert not any(moment.any() for moment in optimizer.moments(param))


@pytest.mark.parametrize("placement", ["device", "disk"])
@pytest.mark.parametrize("weights", ["kahan", "residual", "exact"])
def test_the_weights_extra_bits_outlast_the_moments_and_are_saved(weights, placement, tmp_path):
    options = {"weights": weights, "lr": 2e-4, "placement": placement, "weight_decay": 0}
    options |= {"offload_dir": tmp_path} if placement == "disk" else {}
    optimizer, param, _ = built(dtype=torch.bfloat16, steps=0, **options)
    param.data.fill_(1.0)
    for _ in range(40):  # each is a 20th of the spacing
        param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.state.clear()
    assert (param == 1 - 2 * 2**-8).all()
    resumed = leanadam.AdamW([torch.nn.Parameter(param.detach().clone())], state="int8", **options)
    resumed.load_state_dict(snapshot(optimizer))
    assert_same(snapshot(train(resumed, 1)), snapshot(train(optimizer, 1)))


@pytest.mark.parametrize("restart", ["new optimizer", "clear", "step alone"])
def test_state_that_starts_again_gets_new_rounding_noise(restart):
    param = torch.nn.Parameter(torch.full(SHAPE, 0.05, dtype=torch.bfloat16))
    start, optimizer = param.detach().clone(), None
    param.grad = torch.ones_like(param)
    for _ in range(40):
        if optimizer is None or restart == "new optimizer":
            optimizer = leanadam.AdamW8bit([param], lr=2e-5, weight_decay=0)
        elif restart == "clear":
            optimizer.state.clear()
        else:
            optimizer.state[param]["step"].zero_()
        for _ in range(3):
            optimizer.step()
    assert (param == start).float().mean() < 0.02  # with the same noise each time, three quarters never move


def test_extra_bits_get_new_noise_though_no_weight_has_moved():
    optimizer, param, _ = built(dtype=torch.bfloat16, steps=0, weights="residual", lr=1e-5, weight_decay=0)
    param.data.fill_(1.5)
    param.grad = torch.ones_like(param)
    for _ in range(36):
        optimizer.state.clear()
        optimizer.step()
    assert (param == 1.5).all()
    assert optimizer.state[param]["residual"].view(torch.int8).float().std() < 3.2  # independent draws give 2.8
