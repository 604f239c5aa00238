"""What `health()` tells without the monitor."""

import math
import warnings

import pytest
import torch

import leanadam
from support.training import give_gradients, make_params, params_of, train


def test_a_sound_run_has_nothing_to_report():
    health = train(leanadam.AdamW8bit(make_params()), 2).health()
    assert health.metrics() == {"skipped_steps": 0, "non_finite_weights": 0}
    assert (health.advice, health.monitored_steps, health.step_error) == ((), None, None)
    assert "they need monitor=True" in str(health)


def test_skipped_steps_are_counted_and_warned_of_again_as_they_mount():
    optimizer = train(leanadam.AdamW8bit(make_params(shapes=[(3,)]), max_grad_norm=math.inf), 1)
    params_of(optimizer)[0].grad[0] = torch.nan
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(120):
            optimizer.step()
    assert len(shown) == 3
    assert "It has skipped 100 by now" in str(shown[-1].message)
    assert optimizer.health().skipped_steps == 120
    assert "120 steps were skipped" in optimizer.health().advice[0]


@pytest.mark.parametrize("gradients", ["keep", "offload"])
@pytest.mark.parametrize("clearing", ["model", "optimizer", "in place"])
def test_the_steps_that_a_scaler_skips_are_counted(gradients, clearing):
    model = torch.nn.ParameterList(make_params(shapes=[(3,)]))
    optimizer, scaler = leanadam.AdamW(model.parameters(), gradients=gradients), torch.amp.GradScaler("cpu")
    overflows = [True, True, False, True, False, False, True]
    for number, overflow in enumerate(overflows, 1):
        scaler.scale(model[0].sum() * (math.inf if overflow else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.health().skipped_steps == sum(overflows[:number])
        (model if clearing == "model" else optimizer).zero_grad(set_to_none=clearing != "in place")
    assert (optimizer.health().skipped_steps, optimizer.health().advice) == (4, ())
    for _ in range(20):
        scaler.scale(model[0].sum() * math.nan).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert "The GradScaler skipped 24 steps" in str(optimizer.health())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_that_are_not_finite_are_counted_one_by_one(dtype):
    params = make_params(dtype, [(1100, 500), (7,), (0, 3), (5,)])
    params[0].data = params[0].data.T
    params[0].data[-1, -3:], params[0].data[0, 0], params[1].data[2] = torch.nan, -torch.inf, torch.inf
    params[3].data.fill_(torch.finfo(dtype).max)
    frozen = [
        torch.full((2,), torch.nan),
        torch.ones(2, dtype=torch.int8),
        torch.ones(2, device="meta").requires_grad_(),
    ]
    health = leanadam.AdamW8bit([*params, *frozen]).health()
    assert health.non_finite_weights == 5
    assert "5 weights are NaN or infinite" in str(health)


def test_int8_lion_warns_with_its_gain_at_the_hf_trainers_beta2():
    with pytest.warns(UserWarning, match=r"beta2=0\.999.* 0\.94 times"):
        train(leanadam.Lion8bit(make_params(), betas=(0.9, 0.999)), 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(leanadam.Lion8bit(make_params(), betas=(0.9, 0.998)), 1)
        train(leanadam.Lion(make_params(), betas=(0.9, 0.999), state="bf16"), 1)


def test_a_weight_that_was_trained_counts_after_it_is_frozen():
    optimizer = leanadam.AdamW8bit(params := make_params())
    give_gradients(params, 0)
    params[0].grad[0, 0] = torch.nan
    optimizer.step()
    params[0].requires_grad_(False)
    assert optimizer.health().non_finite_weights == 1
