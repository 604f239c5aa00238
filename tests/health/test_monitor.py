"""`monitor=True`, against the shadow test on every element."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import leanadam
from support.training import (
    assert_same,
    give_gradients,
    gradient,
    make_params,
    params_of,
    randn,
    relative_error,
    snapshot,
    train,
)

# Ragged rows, flat blocks, rows longer than a sampled tile, and a tensor too small to count.
SHAPES = ((24, 301), (901, 7), (3, 2500), (33,))


def build(factory=leanadam.AdamW4bit, dtype=torch.bfloat16, shapes=SHAPES, monitor=True, **options):
    return factory(make_params(dtype, shapes), monitor=monitor, **options)


def figures(optimizer):
    health = optimizer.health()
    return health.monitored_steps, health.step_error, health.step_gain, health.weight_noise


def large(optimizer):
    return torch.cat([each.detach().double().flatten() for each in params_of(optimizer) if each.numel() >= 4096])


def shadow_test(optimizer, exact, steps, first=0):
    """Both have fp32 weights, and no decay. Gives the step error and the gain."""
    pairs = []
    for step in range(first, first + steps):
        before = [large(each) for each in (optimizer, exact)]
        pairs.append([large(train(each, 1, step)) - own for each, own in zip((optimizer, exact), before, strict=True)])
    gain = sum(actual @ expected for actual, expected in pairs) / sum(expected @ expected for _, expected in pairs)
    return sum(relative_error(*pair) for pair in pairs) / steps, gain.item()


def with_fp32_state(optimizer):
    """It goes on from the other's state."""
    groups = [{**group, "params": copy.deepcopy(group["params"]), "state": "fp32"} for group in optimizer.param_groups]
    exact = leanadam.AdamW(groups)
    exact.load_state_dict(optimizer.torch_state_dict())
    return exact


@pytest.mark.parametrize("variant", leanadam.VARIANTS)
def test_every_variant_gives_the_shadow_tests_figures_or_says_why_it_has_none(variant):
    config = leanadam.VARIANTS[variant].config(weight_decay=0.0, monitor=True)
    state = {"state": "int8"} if "state" in config.options() and variant != "adamw_compressed" else {}
    optimizer = config.build(make_params(shapes=SHAPES[:3]), **state)
    exact = config.build(make_params(shapes=SHAPES[:3]), monitor=False)
    for group in exact.param_groups:
        group["state"] = "fp32"
    error, gain = shadow_test(optimizer, exact, steps=12)
    health = optimizer.health()
    if optimizer.param_groups[0]["rule"] in ("adam", "rms_scaled", "lion"):
        assert health.step_error == pytest.approx(error, rel=0.15, abs=1e-4)
        assert (health.step_gain, health.weight_noise) == (pytest.approx(gain, abs=0.005), 0)
    else:
        assert health.metrics().keys() == {"skipped_steps", "non_finite_weights"}
        assert "rule's step of a few rows depends on all the others" in str(health)


def test_a_sample_of_unlike_tensors_gives_the_figure_of_all():
    """The groups differ in size, format and rate, and all of those count."""

    def run(states, **options):
        params = make_params(shapes=[(300, 200), *[(70, 100)] * 20, (40_000,)])
        groups = zip((params[:1], params[1:21], params[21:]), states, (1e-3, 2e-3, 5e-4), strict=True)
        groups = [{"params": own, "state": state, "lr": lr} for own, state, lr in groups]
        return leanadam.AdamW(groups, weight_decay=0, **options)

    optimizer = run(["int4", "int8", "int8"], monitor=True)
    error, _ = shadow_test(optimizer, run(["fp32"] * 3), steps=6)
    assert optimizer.health().step_error == pytest.approx(error, rel=0.15)
    assert optimizer.memory().host_buffer_bytes < 2e6


@pytest.mark.parametrize(
    "options",
    [
        {"state": "int4", "weights": "residual", "block_size": 32},
        {"state": "int8", "weights": "stochastic", "block_size": 2048, "amsgrad": True, "max_grad_norm": 0.1},
        {"state": "fp16", "weights": "kahan", "weight_decay": 0.5, "maximize": True, "backend": "torch"},
        {"state": "lossless_bf16", "weights": "exact"},
    ],
    ids=lambda options: options["state"],
)
def test_it_changes_no_bit_and_its_copies_stay_equal_to_what_they_follow(options):
    plain, optimizer = (train(build(leanadam.Adam, monitor=each, **options), 3) for each in (False, True))
    assert_same(snapshot(optimizer), snapshot(plain))
    before = figures(optimizer)
    optimizer.load_state_dict(snapshot(optimizer))  # a copy that differed would start again here
    assert figures(train(optimizer, 1, 3)) == figures(train(build(leanadam.Adam, **options), 4)) != before
    assert optimizer.health().monitored_steps == 4


@pytest.mark.full
def test_it_changes_no_bit_in_any_case(case):
    runs = [train(case.build(make_params(case.dtype), monitor=each), 3) for each in (False, True)]
    assert_same(*map(snapshot, runs))


def slowly(steps=40, dtype=torch.bfloat16, **options):
    optimizer = build(dtype=dtype, shapes=SHAPES[:1], lr=3e-6, **options)
    (param,) = params_of(optimizer)
    param.data.copy_(param.bfloat16())
    for step in range(steps):
        param.grad = randn(param.shape, step + 1).bfloat16().to(dtype)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize(("mode", "advice"), [("stochastic", "rounding noise is 4."), ("nearest", "has lost 9")])
def test_the_weights_noise_is_told_apart_from_the_formats_error_and_its_cure_works(mode, advice):
    rounded, wide, cured = slowly(weights=mode), slowly(dtype=torch.float32), slowly(weights="residual")
    start, health = large(slowly(steps=0)), rounded.health()
    assert health.weight_noise == pytest.approx(relative_error(large(rounded) - start, large(wide) - start), rel=0.1)
    assert health.step_error == cured.health().step_error == pytest.approx(wide.health().step_error, rel=0.05)
    assert advice in health.advice[0]
    assert "weights='residual'" in str(health)
    assert cured.health().weight_noise < 0.2
    assert not cured.health().advice


def test_a_gain_far_from_one_gets_advice():
    optimizer = build(leanadam.Lion8bit, torch.float32, SHAPES[:1])
    assert not train(optimizer, 10).health().advice
    (param,) = params_of(optimizer)
    for step in range(100):  # one column in a hundred takes the whole range of the codes
        param.grad = randn(param.shape, step) * (1e12 if step % 2 else -1e12) ** (torch.arange(301) % 100 == 0)
        optimizer.step()
    health = optimizer.health()
    assert health.step_gain < 0.95
    assert f"steps go {health.step_gain:.2f} times as far" in health.advice[0]


def test_a_large_step_error_gets_advice():
    optimizer = slowly(200, torch.float32, betas=(0.98, 0.999), block_size=2048)
    assert optimizer.health().step_error > 0.6
    assert "of its length. Use state='int8'" in optimizer.health().advice[0]


def through_backward(optimizer, steps=4):
    for step in range(steps):
        params = params_of(optimizer)
        torch.autograd.backward(params, [gradient(p.shape, i, step).to(p.dtype) for i, p in enumerate(params)])
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize(
    "options",
    [{"placement": "disk", "cpu_threads": 1}, {"gradients": "offload"}, {"gradients": "release"}, {"strided": True}],
    ids=str,
)
def test_the_figures_do_not_depend_on_how_the_step_is_run(options, tmp_path):
    options = options | {"offload_dir": tmp_path} if "placement" in options else dict(options)
    params = make_params(torch.bfloat16, SHAPES[:1])
    if options.pop("strided", False):
        params = [torch.nn.Parameter(each.detach().T.contiguous().T) for each in params]
    optimizer = through_backward(leanadam.AdamW4bit(params, monitor=True, **options))
    assert figures(optimizer) == figures(through_backward(build(shapes=SHAPES[:1])))


def test_released_gradients_displace_part_of_the_sample_as_they_come():
    shapes = [(64, 128)] * 12
    released, kept = (through_backward(build(shapes=shapes, gradients=each)) for each in ("release", "keep"))
    assert figures(released) == pytest.approx(figures(kept), rel=0.1)
    assert released.memory().host_buffer_bytes == kept.memory().host_buffer_bytes


def test_nothing_of_it_is_saved_or_copied():
    optimizer = train(build(), 3)
    assert len(pickle.dumps(optimizer)) == pytest.approx(len(pickle.dumps(train(build(monitor=False), 3))), abs=64)
    for twin in (pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer)):
        assert figures(twin) == (0, None, None, None)
        assert figures(train(twin, 2))[0] == 2


def resume(optimizer):
    other = train(build(leanadam.AdamW, torch.float32, weight_decay=0), 3, first=50)
    optimizer.load_state_dict(other.state_dict())


def scale_in_place(optimizer):
    for entry in optimizer.state.values():
        entry["exp_avg"].mul_(-3)


@pytest.mark.parametrize("state", ["int4", "bf16"])
@pytest.mark.parametrize("change", [resume, scale_in_place, lambda optimizer: optimizer.state.clear()])
def test_it_starts_again_from_state_that_was_loaded_or_edited(state, change):
    optimizer = train(build(leanadam.AdamW, torch.float32, state=state, weight_decay=0), 3)
    change(optimizer)
    optimizer.reload_states()  # encodes an edited moment, so that the shadow starts from the same values
    error, _ = shadow_test(optimizer, with_fp32_state(optimizer), steps=4, first=3)
    assert figures(optimizer)[:2] == (4, pytest.approx(error, rel=0.15))


def test_it_follows_a_change_of_format_and_a_new_group():
    optimizer = train(build(leanadam.AdamW, torch.float32, state="int4", weight_decay=0), 2)
    optimizer.param_groups[0]["state"] = "fp32"
    assert figures(train(optimizer, 2))[:3] == (2, 0, 1)
    optimizer.add_param_group({"params": make_params(shapes=[(200, 300)]), "state": "int4"})
    error, _ = shadow_test(optimizer, with_fp32_state(optimizer), steps=8, first=4)
    assert figures(optimizer)[:2] == (10, pytest.approx(error * 8 / 10, rel=0.15))


def test_parameters_may_be_swapped_and_replaced():
    optimizer = train(build(leanadam.AdamW, torch.float32, state="int4"), 2)
    optimizer.zero_grad()
    torch.utils.swap_tensors(params_of(optimizer)[0], make_params(shapes=SHAPES)[0])
    assert figures(train(optimizer, 1))[0] == 3
    optimizer.state.clear()
    optimizer.param_groups[0].update(params=make_params(), state="fp32")
    assert figures(train(optimizer, 2)) == (2, 0, 1, 0)


def test_weights_that_are_changed_from_outside_are_not_taken_for_noise():
    optimizer = train(build(weights="exact"), 2)
    for param in params_of(optimizer):
        param.data.mul_(-4)
    assert figures(train(optimizer, 2, 2))[::3] == (4, 0)


@pytest.mark.filterwarnings("ignore:leanadam skipped a step")
def test_steps_that_move_nothing_are_left_out():
    optimizer = train(build(max_grad_norm=1.0), 3)
    before = figures(optimizer)
    params_of(optimizer)[0].grad[0, 0] = torch.inf
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, 1)
    optimizer.zero_grad()
    optimizer.step()
    assert figures(optimizer) == before


def test_elements_that_are_not_finite_are_counted_and_spoil_no_figure():
    optimizer = train(build(), 2)
    params_of(optimizer)[0].grad[:, 5] = torch.nan
    optimizer.step()
    assert figures(train(optimizer, 2, 2)) == pytest.approx(figures(train(build(), 5)), rel=0.2)
    assert optimizer.health().non_finite_weights == 24


def test_a_step_that_fails_leaves_no_trace():
    optimizer = train(build(), 2)
    with (
        mock.patch("leanadam.placement.Placement.update", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        train(optimizer, 1, 9)
    assert figures(train(optimizer, 2, 2)) == figures(train(build(), 4))


def test_a_parameter_without_a_gradient_waits():
    optimizer = build(leanadam.AdamW8bit, torch.float32)
    for step in range(6):
        give_gradients(params := params_of(optimizer), step)
        params[step % 3].grad = None
        with torch.inference_mode(step == 0), torch.autocast("cpu"):
            optimizer.step()
    assert figures(optimizer)[:2] == (4, pytest.approx(0.006, rel=0.5))


class Quantised(torch.Tensor):
    def copy_(self, other):
        return super().copy_(other.round(decimals=2))


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        (lambda: make_params(shapes=[(33,)]), "4,096 elements or more"),
        (lambda: make_params(torch.float64), "not in fp64"),
        (lambda: [*make_params(), randn((70, 70), 0).as_subclass(Quantised).requires_grad_()], "tensor subclass"),
    ],
)
def test_it_says_why_it_has_no_figures(params, reason):
    health = train(leanadam.AdamW8bit(params(), monitor=True), 3).health()
    assert (health.step_error, health.step_gain, health.weight_noise) == (None, None, None)
    assert reason in str(health)


def test_it_is_refused_in_a_graph():
    with pytest.raises(ValueError, match="monitor=True can't go with capturable=True"):
        build(capturable=True)
