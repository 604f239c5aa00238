"""Law 4: rounding is unbiased and repeatable."""

import pytest
import torch

import leanadam
from leanadam.formats import FORMATS
from leanadam.formats.buffers import AdamPair
from support.cases import BACKENDS, build
from support.training import assert_same, make_params, randn, snapshot, train

CARRYING_MODES = ["stochastic", "kahan", "residual", "exact"]


def test_threads_tiles_backends_and_the_global_generator_change_no_bit(case, threads, monkeypatch):
    shapes = [(70, 1001), (9001, 7), (3, 5000), (33,)]
    threads(1)
    torch.manual_seed(0)
    generator = torch.get_rng_state()
    expected = snapshot(
        train(case.build(make_params(case.dtype, shapes), backend="triton" if case.sums_in_fp32 else "native"), 2)
    )
    assert torch.equal(torch.get_rng_state(), generator)

    torch.manual_seed(1)
    monkeypatch.setattr("leanadam.backends.reference.TILE", 4500)
    threads(1 if case.backend == "torch" else 3)
    assert_same(snapshot(train(case.build(make_params(case.dtype, shapes)), 2)), expected)


def test_equal_tensors_get_different_noise():
    params = [torch.nn.Parameter(torch.ones(64, 256, dtype=torch.bfloat16)) for _ in range(2)]
    for param in params:
        param.grad = torch.ones_like(param)
    leanadam.AdamW(params, lr=2**-9, weight_decay=0).step()  # half a spacing
    went_down = torch.stack([param.detach().flatten() < 1 for param in params]).float()
    assert went_down.mean().item() == pytest.approx(0.5, abs=0.02)
    assert abs(torch.corrcoef(went_down)[0, 1]) < 0.05


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("state", FORMATS)
def test_stored_moments_are_right_on_average(backend, state, request):
    if backend == "triton" and "lossless" in state and not request.config.getoption("full"):
        pytest.skip("these kernels take long to compile: run with --full")
    rows = 4000
    grad = randn(128, 0).sign() * torch.linspace(-2, 2, 128).exp()
    param = torch.nn.Parameter(torch.zeros(rows, 128))
    param.grad = grad.expand(rows, -1).contiguous()
    optimizer = build(leanadam.AdamW, [param], backend, state=state)
    optimizer.step()
    exp_avg, exp_avg_sq = (moment.double() for moment in optimizer.moments(param))

    def ratio_bits(squares):
        return (squares / squares.amax(-1, keepdim=True)).float().view(torch.int32)

    # Block formats store the first moment over a root of the second, so that is what they are unbiased in.
    def rough_root(squares):
        return ((ratio_bits(squares) >> 1) + 0x1FC00000).view(torch.float32).double()

    first, second = 0.1 * grad.double(), 0.001 * grad.double() ** 2
    if "scales" in optimizer.state[param]:
        exp_avg, first = exp_avg / rough_root(exp_avg_sq), first / rough_root(second)
    if state == "int4":  # unbiased in about the sixth root, taken by scaling the bit pattern as a logarithm
        exp_avg_sq, second = (2 ** (0.18 * ratio_bits(each).double() / 2**23) for each in (exp_avg_sq, second))
    for samples, expected in ((exp_avg, first), (exp_avg_sq, second)):
        allowed = 5 * samples.std(0) / rows**0.5 + 2e-5 * expected.abs()
        assert ((samples.mean(0) - expected).abs() <= allowed).all()


@pytest.mark.parametrize("weights", CARRYING_MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_too_small_for_the_dtype_add_up(weights, dtype):
    stepped, decayed = (torch.nn.Parameter(torch.ones(64, 64, dtype=dtype)) for _ in range(2))
    stepped.grad, decayed.grad = torch.ones_like(stepped), torch.zeros_like(decayed)
    groups = [{"params": [stepped], "weight_decay": 0}, {"params": [decayed], "weight_decay": 0.5}]
    optimizer = leanadam.AdamW8bit(groups, lr=1e-4, weights=weights)
    for _ in range(1000):
        optimizer.step()
    assert stepped.float().mean().item() == pytest.approx(0.9, abs=2e-3)
    assert decayed.float().mean().item() == pytest.approx((1 - 0.5e-4) ** 1000, abs=2e-3)


@pytest.mark.parametrize("state", FORMATS)
def test_the_second_moment_decays_once_gradients_stop(state):
    (param,) = make_params(shapes=[(64, 256)])
    optimizer = train(leanadam.AdamW([param], state=state), 20)
    before = optimizer.moments(param)
    param.grad.zero_()
    for _ in range(700):
        optimizer.step()
    after = optimizer.moments(param)
    assert (after[1] / before[1]).median().item() == pytest.approx(0.999**700, rel=0.01)
    assert after[0].abs().max() < 1e-20 * before[0].abs().max()


@pytest.mark.parametrize("state", [name for name, each in FORMATS.items() if each.largest_decay(AdamPair()) < 1])
def test_momentum_decays_at_its_rate_and_noise_does_not_build_up_at_the_largest_beta1(state):
    (param,) = make_params(shapes=[(4, 2048)])
    beta1 = FORMATS[state].largest_decay(AdamPair())
    optimizer = train(leanadam.AdamW([param], state=state, betas=(beta1, 0.999), block_size=2048), 20)
    before = optimizer.moments(param)[0].double()
    param.grad.zero_()
    for steps in range(1, 2001):
        optimizer.step()
        if steps % 50 == 0:
            after = optimizer.moments(param)[0].double()
            remaining = ((after * before).sum() / before.square().sum()).item()
            assert remaining == pytest.approx(beta1**steps, abs=0.03)
            # Each step adds noise in proportion to what is left, so the noise must fade with the momentum.
            assert (after - beta1**steps * before).norm() < 0.7 * beta1 ** (steps / 2.5) * before.norm()
