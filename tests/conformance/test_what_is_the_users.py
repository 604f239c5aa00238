"""Law 6: what is the user's stays the user's."""

import torch

from support.training import assert_same, give_gradients, make_params, params_of, snapshot, train


def test_gradients_storage_and_strides_are_left_alone(case):
    params = make_params(case.dtype)
    params[1].data = params[1].data.t().contiguous().t()
    places = [(param.data_ptr(), param.stride()) for param in params]
    optimizer = case.build(params, weight_decay=0.1)
    give_gradients(params, 0)
    grads = [param.grad for param in params]
    copies = [grad.clone() for grad in grads]
    optimizer.clip_grad_norm_(0.01)
    optimizer.step()
    assert all(param.grad is grad for param, grad in zip(params, grads, strict=True))
    assert_same(grads, copies)
    assert [(param.data_ptr(), param.stride()) for param in params] == places


def test_weights_changed_from_outside_are_the_ones_trained(case):
    params = make_params(case.dtype)
    optimizer = train(case.build(params, lr=0.01, weight_decay=0), 3)
    params[0].data.zero_()  # pruned
    params[1].data = torch.full_like(params[1], -3.0)  # reloaded, into new storage
    optimizer.param_groups[0]["lr"] = 1e-12
    train(optimizer, 2, first=3)
    assert params[0].abs().max() < 1e-7
    assert (params[1] + 3).abs().max() <= 0.016  # one spacing of bf16


def test_two_optimizers_share_nothing(case):
    first, second = (train(case.build(make_params(case.dtype)), 2) for _ in range(2))
    second.load_state_dict(first.state_dict())
    before = snapshot(first)
    train(second, 2, first=2)
    assert_same(snapshot(first), before)


def test_a_loaded_checkpoint_is_not_written_to(case):
    source = train(case.build(make_params(case.dtype)), 2)
    checkpoint, target = snapshot(source), case.build(params_of(source))
    expected = snapshot(source)
    target.load_state_dict(checkpoint)
    train(target, 1, first=2)
    assert_same(checkpoint, expected)


def test_a_state_dict_that_is_held_survives_the_loading_of_another(case):
    optimizer, other = (train(case.build(make_params(case.dtype)), steps) for steps in (1, 3))
    backup, expected = optimizer.state_dict(), snapshot(optimizer)
    optimizer.load_state_dict(other.state_dict())
    optimizer.load_state_dict(backup)
    assert_same(snapshot(optimizer), expected)


def test_memory_around_a_parameter_is_not_touched(case):
    buffer = torch.full((6000,), 7.0, dtype=case.dtype)
    train(case.build([torch.nn.Parameter(buffer[3 : 3 + 17 * 301].view(17, 301))], lr=0.1), 2)
    assert (torch.cat([buffer[:3], buffer[3 + 17 * 301 :]]) == 7).all()
