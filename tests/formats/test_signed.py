"""int8's coding of a momentum alone, through Lion."""

import pytest
import torch

import leanadam
from support.cases import BACKENDS, build
from support.training import assert_same, make_params, randn, snapshot, train


def stored_momentum(grad):
    """With a beta2 of 0 the momentum is the gradient."""
    param = torch.nn.Parameter(torch.zeros_like(grad))
    param.grad = grad
    optimizer = leanadam.Lion8bit([param], betas=(0.0, 0.0))
    optimizer.step()
    return optimizer.moments(param)[0]


def test_it_takes_just_over_a_byte():
    optimizer = train(leanadam.Lion8bit(make_params(shapes=[(16, 1024)])), 1)
    assert optimizer.memory().state_bytes / (16 * 1024) == pytest.approx(1 + 8 / 256, abs=1e-3)


@pytest.mark.parametrize("spread", [0, 2, 5, 12])
def test_it_is_right_on_average_and_never_has_the_wrong_sign(spread):
    rows, grad = 4000, randn(256, 0) * torch.linspace(-spread, spread, 256).exp()
    samples = stored_momentum(grad.expand(rows, -1).contiguous()).double()
    assert (samples * grad >= 0).all()
    least_level = samples.abs()[samples != 0].min()
    allowed = 5 * samples.std(0) / rows**0.5 + 1e-4 * grad.abs() + 5 * least_level / rows
    assert ((samples.mean(0) - grad).abs() <= allowed).all()


@pytest.mark.parametrize("outlier", [1e2, 1e4, 1e8, 1e30, 3e38, torch.inf, torch.nan])
def test_small_elements_beside_an_outlier_keep_their_signs_and_sizes(outlier):
    grad = randn((16, 256), 0).sign() * (0.1 + randn((16, 256), 1).abs())
    grad[:, 0], grad[:, 1] = outlier, 0
    stored = stored_momentum(grad)
    assert stored.isfinite().all()
    assert not stored[:, 1].any()
    assert ((stored / grad)[:, 2:] - 1).abs().max() < 0.25


def test_a_row_that_gets_no_more_gradient_keeps_its_signs():
    (param,) = make_params(shapes=[(16, 256)])
    optimizer = train(leanadam.Lion8bit([param]), 5)
    (before,) = optimizer.moments(param)
    param.grad.zero_()
    for _ in range(1000):
        optimizer.step()
    (after,) = optimizer.moments(param)
    assert (after.sign() == before.sign()).float().mean() > 0.98
    assert (after.norm() / before.norm()).item() == pytest.approx(0.99**1000, rel=0.02)


def test_its_steps_follow_fp32s_over_a_long_run_with_outliers():
    params = [torch.nn.Parameter(torch.zeros(16, 256)) for _ in range(2)]
    optimizer = leanadam.Lion([{"params": params[:1]}, {"params": params[1:], "state": "int8"}], lr=1)
    generator, columns, mean = torch.Generator().manual_seed(0), (0.5 * randn(256, 1)).exp(), 0.1 * randn((16, 256), 2)
    for step in range(1000):
        grad = (torch.randn(16, 256, generator=generator) + mean) * columns
        grad[:, 0] = 1e12 if step == 300 else grad[:, 0]
        params[0].grad = params[1].grad = grad
        optimizer.step()
    exact, coded = (param.detach()[:, 1:].flatten() for param in params)
    assert (coded @ exact / (exact @ exact)).item() == pytest.approx(1, abs=0.03)
    assert (coded - exact).norm() / exact.norm() < 0.2


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "torch"])
@pytest.mark.parametrize("block_size", [None, 32, 2048])
def test_every_backend_gives_the_same_bits(backend, block_size):
    def run(backend):
        params = make_params(shapes=[(17, 301), (683, 6), (16, 1024), (33,)])  # the second ends in a block of two
        optimizer = build(leanadam.Lion8bit, params, backend, block_size=block_size, weight_decay=0.1, maximize=True)
        for step in range(4):
            for param in params:
                chance, spread = randn(param.shape, step + 10), torch.linspace(0, 6, param.numel()).view_as(param)
                param.grad = randn(param.shape, step) * (randn(param.shape, 9) * spread).exp()
                param.grad[chance > 2.6] *= 1e9
                param.grad[chance < -3.2] = (1e7, 3e38, -torch.inf, 1e-42)[step]
                param.grad.view(-1)[:254] = 0
                param.grad.view(-1)[1024:1280] *= 1e-33
            optimizer.step()
        return snapshot(optimizer)

    assert_same(run(backend), run("torch"))


@pytest.mark.parametrize(("word", "value"), [(0, -1), (0, 0x7F800000), (0, 0x7F000000), (1, 22), (1, -1)])
def test_damaged_scales_are_refused(word, value):
    optimizer = train(leanadam.Lion8bit(make_params()), 1)
    checkpoint = snapshot(optimizer)
    checkpoint["state"][0]["exp_avg_scales"][3, 1, word] = value
    with pytest.raises(ValueError, match="exp_avg_scales"):
        optimizer.load_state_dict(checkpoint)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(
            ({"state": state}, f"'{state}' can't hold the 'lion' rule's state. Choose from: fp32, bf16, int8")
            for state in ("fp16", "fp8", "int4", "lossless", "lossless_bf16")
        ),
        ({"state": "int8", "betas": (0.9, 0.9999)}, "beta2 of at most 0.999"),
    ],
)
def test_a_format_that_cannot_hold_the_momentum_is_refused_by_name(options, cause):
    with pytest.raises(ValueError, match=cause):
        leanadam.Lion(make_params(), **options)
