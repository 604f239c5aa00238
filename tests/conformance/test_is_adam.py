"""Law 1: it is the rule that it names."""

import pytest
import torch

import leanadam
from support.cases import BACKENDS, build
from support.training import give_gradients, make_params, relative_error, train
from support.transcription import Transcription

# The error allowed in the sum of 12 updates, relative to that sum.
STATE_BUDGET = {
    "fp32": 1e-5,
    "lossless": 1e-5,
    "fp16": 2e-3,
    "bf16": 1e-2,
    "lossless_bf16": 1e-2,
    "int8": 3e-2,
    "fp8": 6e-2,
    "int4": 0.35,
}
# A sign that flips is off by two whole steps.
LION_STATE_BUDGET = {"fp32": 1e-5, "bf16": 0.04, "int8": 0.08}
WEIGHT_BUDGET = {torch.float32: 0, torch.float16: 3e-3, torch.bfloat16: 2e-2}

WITH_L2_DECAY = ("adam_8bit", "adam_4bit", "adam_fp8")

OPTIONS = [
    {},
    {"lr": 0.1, "weight_decay": 0.5},  # where the order of decay and step shows
    {"lr": 0.01, "weight_decay": 0.1, "maximize": True},
    {"amsgrad": True, "betas": (0.8, 0.5)},
    {"betas": (0.0, 0.0), "eps": 1e-3},
    {"lr": torch.tensor(0.01), "eps": 0.1},
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_fp32_state_matches_torch(backend, name, options):
    ours, theirs = make_params(), make_params()
    optimizer = train(build(getattr(leanadam, name), ours, backend, **options), 10)
    reference = train(getattr(torch.optim, name)(theirs, **options), 10)
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine, other, rtol=1e-5, atol=1e-6)
        for moment, key in zip(optimizer.moments(mine), ("exp_avg", "exp_avg_sq"), strict=True):
            assert relative_error(moment, reference.state[other][key]) < 1e-6


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("inside_step", [True, False])
@pytest.mark.parametrize("limit", [0.3, 1e6])
def test_clipping_equals_clip_then_step_on_accumulated_gradients(backend, name, inside_step, limit):
    ours, theirs = make_params(), make_params()
    options = {"eps": 1e-3, "weight_decay": 0.1}
    optimizer = build(getattr(leanadam, name), ours, backend, max_grad_norm=limit if inside_step else None, **options)
    reference = getattr(torch.optim, name)(theirs, **options)
    for step in range(3):
        for params in (ours, theirs):
            for batch in range(4):  # the last parameter takes part in one micro-batch only
                sum((p * (batch + step - 1)).sin().sum() for p in params[: 2 + (batch == 0)]).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs, limit)
        if not inside_step:
            torch.testing.assert_close(optimizer.clip_grad_norm_(limit), norm, rtol=1e-5, atol=0)
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


def test_every_variant_follows_its_rule(case):
    params = make_params(case.dtype)
    scaled = case.variant == "adamw_scale"
    options = {"lr": 0.2 if scaled else 0.01, "weight_decay": 0.1, "betas": (0.9, 0.9), "eps": 1e-4}
    optimizer = case.build(params, **options)
    rules = {
        "rms_scaled": scaled,
        "lion": case.is_lion,
        "muon": case.is_muon,
        "adam_factored": case.is_factored,
        "adam": True,
    }
    documented = {
        "rule": next(name for name, holds in rules.items() if holds),
        "decoupled_weight_decay": case.variant not in WITH_L2_DECAY,
        "bias_correction": True,
        "amsgrad": case.amsgrad,
        "maximize": case.maximize,
    }
    exact = Transcription(params, options | documented, case.max_grad_norm)
    starts = list(exact.weights)
    for step in range(12):
        give_gradients(params, step)
        exact.step([param.grad for param in params])
        optimizer.step()
    for param, start, expected, report in zip(params, starts, exact.weights, optimizer.memory().tensors, strict=True):
        budget = (LION_STATE_BUDGET if case.is_lion else STATE_BUDGET)[
            report.format.removeprefix("factored_")
        ] + WEIGHT_BUDGET[case.dtype]
        budget += 0.02 * (case.is_muon and param.ndim > 1)  # its iteration is in bf16
        assert relative_error(param - start, expected - start) < budget


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("correct_bias", [True, False])
def test_the_scaled_rule_takes_its_rms_over_finite_weights_and_from_a_floor(backend, correct_bias):
    params = make_params()
    with torch.no_grad():
        params[0][0, :3] = torch.tensor([-torch.inf, torch.inf, torch.nan])
        params[2].zero_()
    optimizer = build(leanadam.AdamWScale, params, backend, lr=0.1, weight_decay=0.5, correct_bias=correct_bias)
    documented = {"betas": (0.9, 0.999), "eps": 1e-6, "amsgrad": False, "maximize": False, "rule": "rms_scaled"}
    options = {"lr": 0.1, "weight_decay": 0.5, "decoupled_weight_decay": True, "bias_correction": correct_bias}
    exact = Transcription(params, documented | options)
    for step in range(5):
        give_gradients(params, step)
        exact.step([param.grad for param in params])
        optimizer.step()
    for param, expected in zip(params, exact.weights, strict=True):
        scale = expected[expected.isfinite()].abs().max().item()
        torch.testing.assert_close(param.double(), expected, rtol=0, atol=1e-6 * scale, equal_nan=True)
