"""Law 5: zero stays zero, and trouble stays local."""

import pytest
import torch

import leanadam
from leanadam.formats import FORMATS
from support.training import assert_same, give_gradients, make_params, params_of, randn, relative_error, snapshot, train


@pytest.mark.parametrize("eps", [1e-8, 0.0])
def test_an_element_that_never_had_a_gradient_stays_put(case, eps):
    params, starts = make_params(case.dtype), make_params(case.dtype)
    optimizer = case.build(params, lr=0.1, weight_decay=0, eps=eps)

    def idle(tensor):
        """Muon mixes a matrix's elements, so there it takes a whole row."""
        return (tensor if case.is_muon else tensor.view(-1))[::3]

    for step in range(4):
        give_gradients(params, step)
        for param in params:
            idle(param.grad).zero_()
        optimizer.step()
    for param, start in zip(params, starts, strict=True):
        assert_same(idle(param), idle(start))
        moments = optimizer.moments(param)[: 1 if case.is_factored else None]  # factors are a row's and a column's
        assert not any(idle(moment).any() for moment in moments)


@pytest.mark.parametrize("size", [1e-18, 1e-21, 1e-25])
def test_a_gradient_whose_square_underflows_takes_no_huge_step_at_an_eps_of_zero(size):
    param = torch.nn.Parameter(torch.zeros(4))
    param.grad = torch.full_like(param, size)
    leanadam.AdamW([param], lr=1, eps=0).step()
    assert 0 < -param[0] <= 1


def test_a_positive_second_moment_never_decodes_to_zero(case):
    if case.is_lion or case.is_muon:
        pytest.skip("it has no second moment")
    (param,) = make_params(case.dtype, [(64, 128)])
    exponents = (-7, 4) if case.dtype == torch.float16 else (-17, 17)
    exponents = (-4, 4) if case.is_factored else exponents  # its row's and its column's smallness multiply
    spread = torch.logspace(*exponents, 128).expand(32, -1)  # within blocks, and then from block to block
    param.grad = torch.cat([spread, spread[0, ::4, None].expand(-1, 128)]).to(case.dtype)
    optimizer = case.build([param], max_grad_norm=None)
    optimizer.step()
    assert (optimizer.moments(param)[1] > 0).all()


@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
def test_a_bad_gradient_harms_its_own_weight_alone(case, poison):
    runs = []
    for value in (poison, 0):
        params = make_params(case.dtype)
        optimizer = train(case.build(params, max_grad_norm=None, lr=0.01), 1)
        give_gradients(params, 1)
        for param in params:
            param.grad.view(-1)[5] = value
        optimizer.step()
        runs.append(params_of(train(optimizer, 2, first=2)))
    for poisoned, clean, start in zip(*runs, make_params(case.dtype), strict=True):
        healthy = torch.arange(poisoned.numel()).view_as(poisoned) != 5
        has_a_sign = case.is_lion and poison == -torch.inf
        assert (~poisoned.isfinite()).flatten().nonzero().tolist() == ([] if has_a_sign else [[5]])
        assert relative_error((poisoned - start)[healthy], (clean - start)[healthy]) < 0.1


@pytest.mark.parametrize("inside_step", [True, False])
def test_a_non_finite_norm_skips_the_whole_step(case, inside_step):
    params = make_params(case.dtype)
    optimizer = train(case.build(params, max_grad_norm=1.0 if inside_step else None), 1)
    before = snapshot(optimizer)
    params[-1].grad[0] = torch.inf
    if not inside_step:
        assert optimizer.clip_grad_norm_(1.0) == torch.inf
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
    assert train(optimizer, 1).state[params[0]]["step"] == 2


def test_a_rate_of_zero_changes_no_weight(case):
    optimizer = train(case.build(make_params(case.dtype), weight_decay=0.1), 2)
    before = snapshot(optimizer)["weights"]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    assert_same(params_of(train(optimizer, 2, first=2)), before)


def test_infinite_weights_stay_infinite(case):
    params = make_params(case.dtype)
    params[0].data[0, 0] = -torch.inf  # a mask
    train(case.build(params, weight_decay=0), 3)
    assert params[0][0, 0] == -torch.inf
    assert params[0].isfinite().sum() == params[0].numel() - 1


@pytest.mark.parametrize("state", FORMATS)
@pytest.mark.parametrize("smallness", [1e-2, 1e-4, 1e-7])
def test_a_tiny_coordinate_beside_an_outlier_never_steps_far_past_the_rate(state, smallness):
    param = torch.nn.Parameter(torch.zeros(32, 256))
    optimizer = leanadam.AdamW([param], lr=1.0, weight_decay=0, eps=1e-12, state=state)
    for step in range(60):
        param.grad = randn(param.shape, step) * smallness
        param.grad[:, 0] = 1
        param.data.zero_()
        optimizer.step()
        assert param.abs().max() < (3 if state == "int4" else 1.3)


@pytest.mark.parametrize("state", FORMATS)
def test_a_rare_row_moves_as_under_fp32_adam(state):
    ours, theirs = (torch.nn.Parameter(torch.zeros(32, 128)) for _ in range(2))
    optimizers = leanadam.AdamW([ours], state=state), torch.optim.AdamW([theirs])
    for step in range(300):
        ours.grad = theirs.grad = randn(ours.shape, step)
        ours.grad[16:] *= 1e-3 * (step % 100 == 0)
        for optimizer in optimizers:
            optimizer.step()
    assert relative_error(ours[16:], theirs[16:]) < {"int4": 0.35, "fp8": 0.08}.get(state, 0.03)
