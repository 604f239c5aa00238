"""Laws 1 and 5 over many steps, where a format's small faults add up. The backends agree, so one of them is enough."""

import warnings

import pytest
import torch

import leanadam
from support.cases import BACKENDS, build
from support.training import assert_same, make_params, randn, relative_error, snapshot, train

BLOCK_FORMATS = ["int8", "int4", "fp8", "fp16"]
SHAPE = (16, 256)


def noisy_gradients(steps, mean):
    generator = torch.Generator().manual_seed(0)
    return ((torch.randn(SHAPE, generator=generator) + mean) * 1e-3 for _ in range(steps))


def beside_torch(**options):
    """Returns a function that takes a step in both, from zero, and returns our update and torch's."""
    ours, theirs = (torch.nn.Parameter(torch.zeros(SHAPE)) for _ in range(2))
    optimizers = (
        leanadam.AdamW([ours], **options),
        torch.optim.AdamW([theirs], fused=True, amsgrad=options.get("amsgrad", False)),
    )

    def step(grad):
        for param, optimizer in zip((ours, theirs), optimizers, strict=True):
            param.data, param.grad = param.data.zero_(), grad
            optimizer.step()
        return torch.stack([ours.detach(), theirs.detach()])

    return step


def test_int4s_steps_have_adams_length_where_columns_differ_in_scale():
    step, columns = beside_torch(state="int4"), randn(256, 1).exp()
    updates = [step(grad * columns) for grad in noisy_gradients(3000, 0.1 * randn(SHAPE, 2))]
    ours, theirs = torch.stack(updates[2000::5], 1).flatten(1)
    assert (ours @ theirs / (theirs @ theirs)).item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("state", BLOCK_FORMATS)
def test_huge_gradient_elements_leave_their_neighbours_at_full_speed(state, amsgrad):
    step, total = beside_torch(state=state, amsgrad=amsgrad), 0
    for number, grad in enumerate(noisy_gradients(150, 1.0)):
        if number == 0:
            grad[0, 0] = 1e6
        if number == 20:
            grad[1, 0], grad[2, :3], grad[3, 0] = -1e6, torch.tensor([1e18, -1e3, 1e9]), 1e30
        total += step(grad)
    ours, theirs = total[:, :4, 3:128].mean(2)
    assert (ours / theirs).tolist() == pytest.approx([1] * 4, abs=0.08)


@pytest.mark.parametrize("state", BLOCK_FORMATS)
def test_a_gradient_that_stays_huge_or_fills_a_block_is_no_outlier(state):
    step = beside_torch(state=state)
    for number, grad in enumerate(noisy_gradients(200, 0.0)):
        grad[0, 0] = 1e4
        grad[1, ::2] = 1e4 if number == 190 else grad[1, ::2]
        ours, theirs = step(grad)
    assert ours[0, 0].item() == pytest.approx(theirs[0, 0].item(), rel=0.2 if state == "int4" else 0.05)
    assert ours[1, ::2].mean().item() == pytest.approx(theirs[1, ::2].mean().item(), rel=0.05)


@pytest.mark.parametrize("state", BLOCK_FORMATS)
def test_loading_keeps_an_outlier_whole(state):
    (param,) = make_params(shapes=[SHAPE])
    param.grad = randn(SHAPE, 0) * 1e-3
    param.grad[0, 0] = 1e6
    theirs, ours = torch.optim.AdamW([param]), leanadam.AdamW([param], state=state)
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    assert relative_error(ours.moments(param)[1], theirs.state[param]["exp_avg_sq"]) < 1e-3


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "torch"])
@pytest.mark.parametrize("state", ["int4", "fp8"])  # under AMSGrad int4 has int8's grid too, and fp16 is as fp8
def test_every_backend_limits_outliers_to_the_same_bits(state, backend):
    def run(backend):
        params = make_params(shapes=[(17, 301), (683, 6)])  # the second ends in a block of two
        optimizer = build(leanadam.AdamW, params, backend, state=state, amsgrad=True)
        for step in range(3):
            for param in params:
                param.grad = randn(param.shape, step)
                chance = randn(param.shape, step + 10)
                param.grad[chance > 2.4] *= 1e9
                param.grad[chance < -2.8] = 1e7
                param.grad.view(-1)[-1] = 1e12
                param.grad.view(-1)[:254] = 0
            optimizer.step()
        return snapshot(optimizer)

    assert_same(run(backend), run("torch"))


@pytest.mark.parametrize("state", ["fp8", "int4"])
def test_amsgrad_warns_where_it_would_shorten_the_steps(state):
    params = make_params()
    with pytest.warns(UserWarning, match=rf"amsgrad=True.*'{state}'.* 0\.\d+ times"):
        train(leanadam.AdamW(params, amsgrad=True, state_overrides={params[0]: state}), 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "With amsgrad")
        train(leanadam.AdamW(params, state=state), 1)
        train(leanadam.AdamW8bit(params, amsgrad=True), 1)
