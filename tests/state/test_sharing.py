"""Law 2 for state that two parameters, or two optimizers, share."""

import copy
import gc

import pytest
import torch

import leanadam
from support.training import assert_same, make_params, params_of, snapshot, train

SHAPES = [(64, 64)] * 2


@pytest.mark.parametrize("state", ["fp32", "int8", "lossless"])
@pytest.mark.parametrize("given", [lambda entry: entry, copy.copy], ids=["the entry", "its tensors"])
def test_state_that_two_parameters_share_is_refused_with_a_remedy_that_works(state, given):
    optimizer = train(leanadam.AdamW(make_params(shapes=SHAPES), state=state), 2)
    first, second = params_of(optimizer)
    optimizer.state[second] = given(optimizer.state[first])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"parameter 1.* shares .* with parameter 0.*deepcopy"):
        train(optimizer, 1)
    assert_same(snapshot(optimizer), before)
    optimizer.state[second] = copy.deepcopy(optimizer.state[first])
    assert [entry["step"] for entry in train(optimizer, 1).state.values()] == [3, 3]


@pytest.mark.parametrize("gradients", ["keep", "offload", "release"])
def test_an_entry_that_is_shared_while_it_is_empty_is_refused(gradients):
    first, second = make_params(shapes=SHAPES)
    optimizer = leanadam.AdamW8bit([first, second], gradients=gradients)
    optimizer.state[second] = optimizer.state[first]
    with pytest.raises(ValueError, match="shares its entry"):  # noqa: PT012
        (first * second).sum().backward()
        optimizer.step()
    assert_same([first, second], make_params(shapes=SHAPES))


def test_one_tensor_as_both_moments_is_refused():
    optimizer = train(leanadam.AdamW(make_params(shapes=SHAPES)), 1)
    entry = optimizer.state[params_of(optimizer)[0]]
    entry["exp_avg"] = entry["exp_avg_sq"] = torch.zeros(SHAPES[0])
    with pytest.raises(ValueError, match="are one tensor"):
        train(optimizer, 1)


def test_a_parameter_may_take_over_the_entry_of_one_that_no_longer_steps():
    optimizer, expected = (train(leanadam.AdamW8bit(make_params(shapes=SHAPES[:1])), 2) for _ in range(2))
    (old,) = params_of(optimizer)
    new = torch.nn.Parameter(old.detach().clone())
    optimizer.param_groups[0]["params"], optimizer.state[new] = [new], optimizer.state[old]
    assert_same(*(params_of(train(each, 1, first=2)) for each in (optimizer, expected)))


@pytest.mark.parametrize("gradients", ["keep", "offload", "release"])
@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_a_shallow_copy_of_the_optimizer_shares_its_state_and_outlives_it(state, gradients):
    def step(optimizer):
        sum(param.float().square().sum() for param in params_of(optimizer)).backward()
        optimizer.step()
        optimizer.zero_grad()

    optimizer, expected = (
        leanadam.AdamW(make_params(torch.bfloat16, SHAPES), state=state, weights="kahan", gradients=gradients)
        for _ in range(2)
    )
    twin = copy.copy(optimizer)
    assert (twin.state, twin.param_groups) == (optimizer.state, optimizer.param_groups)
    step(twin), step(optimizer), step(twin)
    del optimizer
    gc.collect()
    step(twin)
    for _ in range(4):
        step(expected)
    assert_same(snapshot(twin), snapshot(expected))
