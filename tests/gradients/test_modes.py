"""`gradients="offload"` and `"release"` with CPU parameters. The device tests cover the copying."""

import inspect
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import leanadam
from support.networks import batches, make_network
from support.training import assert_same, make_params, params_of, randn, snapshot, train

MODES = ["offload", "release"]


class Awkward(nn.Module):
    """Tied weights, a frozen one, an unused one, one that only the first micro-batch uses, and checkpointing."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.body, self.reentrant = make_network(), reentrant
        self.tied, self.rare, self.unused = (nn.Parameter(randn((64, 64), seed) / 8) for seed in range(3))
        self.body[1].bias.requires_grad_(False)

    def forward(self, batch, number=0):
        hidden = checkpoint(lambda x: self.body(x) @ self.tied, batch @ self.tied, use_reentrant=self.reentrant)
        return (hidden @ self.rare if number % 4 == 0 else hidden).float().square().mean()


def fit(model, optimizer, micro_batches=1, before_step=lambda: None):
    for number, batch in enumerate(batches()):
        model(batch.to(model.tied.dtype), number).backward()
        if (number + 1) % micro_batches == 0:
            before_step()
            optimizer.step()
            model.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("clipping", ["max_grad_norm", "method", "torch's function"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_four_offloaded_micro_batches_with_clipping_equal_torch(clipping, reentrant):
    ours, theirs, norms = Awkward(reentrant), Awkward(reentrant), []
    options = {"lr": 0.01, "eps": 1e-3}
    expected = fit(
        theirs,
        torch.optim.AdamW(theirs.parameters(), **options),
        4,
        lambda: norms.append(clip_grad_norm_(theirs.parameters(), 0.1)),
    )
    limit = 0.1 if clipping == "max_grad_norm" else None
    optimizer = leanadam.AdamW(ours.parameters(), gradients="offload", max_grad_norm=limit, **options)

    seen = []

    def clip():
        assert not any(type(param.grad) is torch.Tensor for param in ours.parameters())
        if not limit:
            norm = optimizer.clip_grad_norm_(0.1) if clipping == "method" else clip_grad_norm_(ours.parameters(), 0.1)
            assert norm.item() == pytest.approx(norms[len(seen)].item(), rel=1e-5)
            seen.append(norm)

    torch.testing.assert_close(fit(ours, optimizer, 4, clip), expected, rtol=0, atol=1e-6)
    assert optimizer.grad_norm == pytest.approx(norms[-1].item(), rel=1e-5)
    assert min(norms) > 0.1
    assert ours.unused not in optimizer.state


@pytest.mark.parametrize("gradients", MODES)
@pytest.mark.parametrize("name", leanadam.VARIANTS)
def test_without_accumulation_no_bit_differs_from_keeping(name, gradients):
    outcomes = []
    for mode in ("keep", gradients):
        model = Awkward().bfloat16()
        config = leanadam.VARIANTS[name].config
        config = config(gradients=mode, amsgrad="amsgrad" in config.options() and name != "adamw_factored")
        optimizer = config.build(config.groups(model))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_, schedule=schedule: schedule.step())
        outcomes.append([fit(model, optimizer), optimizer.moments(model.tied), optimizer.moments(model.rare)])
    assert_same(*outcomes)


@pytest.mark.parametrize(("accumulate_in", "expected"), [("fp32", 1 + 3 * 2**-9), ("bf16", 1)])
def test_sums_are_kept_in_their_own_dtype(accumulate_in, expected):
    param = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    optimizer = leanadam.AdamW([param], gradients="offload", accumulate_in=accumulate_in)
    forecast = optimizer.memory()
    for factor in (1, 2**-9, 2**-9, 2**-9):
        (param * factor).backward()
    assert optimizer.clip_grad_norm_(9) == expected
    optimizer.step()
    assert optimizer.memory().gradient_bytes == forecast.gradient_bytes == {"fp32": 4, "bf16": 2}[accumulate_in]


def test_a_non_finite_norm_skips_the_step_and_leaves_nothing_behind():
    ours, twin = (train(leanadam.AdamW8bit(make_params(), gradients="offload", max_grad_norm=1), 1) for _ in range(2))
    (params_of(ours)[0] * torch.inf).sum().backward()
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        ours.step()
    assert_same(snapshot(train(ours, 1, 1)), snapshot(train(twin, 1, 1)))


@pytest.mark.parametrize("gradients", MODES)
def test_a_step_consumes_gradients_that_were_assigned(gradients):
    taken, kept = (train(leanadam.AdamW8bit(make_params(), gradients=mode), 2) for mode in (gradients, "keep"))
    assert_same(snapshot(taken), snapshot(kept))
    taken.step()
    assert_same(snapshot(taken), snapshot(kept))


def fail_halfway(model):
    hidden = model[:2](torch.ones(64))
    hidden.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[2:](hidden).sum().backward()


@pytest.mark.parametrize("through_the_model", [False, True])
def test_offload_forgets_a_backward_pass_that_raised_at_zero_grad(through_the_model):
    models = make_network(), make_network()
    optimizers = [leanadam.AdamW(model.parameters(), gradients="offload") for model in models]
    fail_halfway(models[0])
    (models if through_the_model else optimizers)[0].zero_grad()
    for model, optimizer in zip(models, optimizers, strict=True):
        model(torch.ones(64)).square().sum().backward()
        optimizer.step()
    assert_same(*map(snapshot, optimizers))


def test_release_refuses_max_grad_norm():
    with pytest.raises(ValueError, match="can't clip"):
        leanadam.AdamW(make_params(), gradients="release", max_grad_norm=1)


def test_release_names_reentrant_checkpointing_of_a_shared_weight():
    model = Awkward(reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        fit(model, leanadam.AdamW(model.parameters(), gradients="release"))


@pytest.mark.parametrize("gradients", ["keep", "offload"])
def test_asking_for_the_norm_again_does_not_undo_clipping(gradients):
    param = nn.Parameter(torch.zeros(4))
    optimizer = leanadam.AdamW([param], betas=(0.0, 0.9), gradients=gradients)
    (param * 50).sum().backward()
    assert [optimizer.clip_grad_norm_(limit) for limit in (1, torch.inf, 7)] == [100] * 3
    optimizer.step()
    assert optimizer.moments(param)[0].norm().item() == pytest.approx(1)


def test_clipping_works_inside_a_compiled_function():
    param = nn.Parameter(torch.zeros(4))
    optimizer = leanadam.AdamW([param], betas=(0.0, 0.9), gradients="offload")
    (param * 50).sum().backward()
    assert torch.compile(lambda: clip_grad_norm_([param], 1) + 1, backend="eager")() == 101
    optimizer.step()
    assert optimizer.moments(param)[0].norm().item() == pytest.approx(1)


def test_one_clip_spans_optimizers_of_either_kind():
    outcomes = []
    for gradients in ("offload", "keep"):
        model = make_network()
        optimizers = [
            leanadam.AdamW(model[i].parameters(), eps=0.1, gradients=gradients if i else "keep") for i in (0, 1, 3)
        ]
        model(torch.ones(64)).square().sum().backward()
        norm = clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
        outcomes.append([norm, model.state_dict()])
    torch.testing.assert_close(*outcomes, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("options", "cause"), [({"gradients": "ofload"}, "Did you mean 'offload'"), ({"accumulate_in": "bf16"}, "is for")]
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        leanadam.AdamW(make_params(), **options)


def test_neither_mode_patches_torch():
    """Any patch would outlast the test that caused it, so this looks for functions of ours wherever they were put."""
    for gradients in MODES:
        model = Awkward()
        fit(model, leanadam.AdamW(model.parameters(), gradients=gradients))
    optimizers, modules = sys.modules["torch.optim.optimizer"], nn.modules.module
    owners = nn.utils, nn.utils.clip_grad, nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, torch.Tensor
    tables = optimizers._global_optimizer_pre_hooks, modules._global_forward_pre_hooks, *map(vars, owners)
    functions = [each for table in tables for each in table.values() if inspect.isfunction(each)]
    assert len(functions) > 100
    assert not [each for each in functions if each.__globals__["__name__"].startswith("leanadam")]
