"""What `gradients="release"` honours, and how it refuses the rest."""

import functools
import math
import os
import shutil
import signal
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import leanadam
from leanadam import backends
from support.gradient_loops import Run
from support.training import assert_same, randn, snapshot

releasing = functools.partial(leanadam.AdamW, gradients="release")


def after_the_trial():
    run = Run(releasing)
    run.backward()
    run.step()
    return run


def counts(run):
    return [int(run.optimizer.state[param]["step"]) for param in run.params]


REFUSED = {
    "clipping": (lambda run: clip_grad_norm_(run.params, 0.1), "can't clip"),
    "its own clipping": (lambda run: run.optimizer.clip_grad_norm_(1), "can't clip"),
    "clipping by value": (lambda run: clip_grad_value_(run.params, 1), "can't be edited"),
    "scaling": (lambda run: run.grads[0].div_(2), "can't scale"),
    "masking": (lambda run: run.grads[0][0].zero_(), "can't be edited"),
    "accumulating": (Run.backward, "second gradient"),
    "assigning": (lambda run: (setattr(run.params[1], "grad", torch.ones(12)), run.step()), "second gradient"),
    "another optimizer": (lambda run: torch.optim.AdamW(run.params, weight_decay=0).step(), "Another optimizer"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_raises_before_a_weight_changes_however_often_it_is_tried(name):
    run, (action, cause) = Run(releasing), REFUSED[name]
    for _ in range(2):
        run.backward()
        with pytest.raises(RuntimeError, match=cause):
            action(run)
        run.optimizer.zero_grad()
    assert_same(run.params, Run(releasing).params)


@pytest.mark.parametrize("name", REFUSED)
def test_it_raises_in_later_steps_too_and_changes_nothing_more(name):
    run, (action, cause) = after_the_trial(), REFUSED[name]
    run.backward()
    before = snapshot(run.optimizer)
    with pytest.raises(RuntimeError, match=cause):
        action(run)
    assert_same(snapshot(run.optimizer), before)


def test_a_grad_scaler_is_refused_before_a_weight_changes():
    run, scaler = Run(releasing), torch.amp.GradScaler("cpu")
    scaler.scale(run.loss()).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(run.optimizer)
    assert_same(run.params, Run(releasing).params)


def test_only_the_first_backward_pass_leaves_the_update_to_step():
    run, seen = Run(releasing), []
    for _ in range(3):
        run.backward()
        seen.append(counts(run))
        run.step()
    assert seen == [[0] * 3, [2] * 3, [3] * 3]


def test_with_no_room_for_the_trial_the_first_pass_updates_at_once(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=1000))
    (run := Run(releasing)).backward()
    assert counts(run) == [1] * 3


def test_norms_can_be_logged():
    logs = []
    for run in (Run(releasing), Run(leanadam.AdamW)):
        for _ in range(2):
            run.backward()
            norms = [param.grad.data.norm(2) for param in run.params if param.grad is not None]
            logs.append([norms, clip_grad_norm_(run.params, math.inf), run.optimizer.clip_grad_norm_(math.inf)])
            run.step()
    torch.testing.assert_close(logs[:2], logs[2:])


def test_other_reads_go_on_with_a_warning():
    run = after_the_trial()
    run.backward()
    grad = run.grads[0]
    with pytest.warns(RuntimeWarning, match="Only its 2-norm is known"):
        assert grad.pow(2).sum().sqrt().item() == pytest.approx(grad.norm().item())
    with pytest.warns(RuntimeWarning, match="Only its 2-norm is known"):
        assert grad.isfinite().all()
    run.step()


@pytest.mark.parametrize("through_the_model", [False, True])
def test_it_says_what_a_backward_pass_that_raised_has_updated_and_goes_on(through_the_model):
    run = after_the_trial()
    with run.params[1].register_hook(lambda grad: 1 / 0), pytest.raises(ZeroDivisionError):
        run.backward()
    with pytest.warns(RuntimeWarning, match="updated 1 parameters"):
        ((run.model if through_the_model else run.optimizer).zero_grad(), run.backward())
    run.step()
    assert counts(run) == [2, 2, 3]
    assert {type(param) for param in run.params} == {nn.Parameter}


@pytest.mark.parametrize("in_trial", [False, True])
def test_after_an_interrupt_no_parameter_takes_its_gradient_twice(monkeypatch, in_trial):
    prepare, interrupts = backends.TorchBackend.prepare, []

    def interrupted(*arguments):
        if interrupts:
            os.kill(os.getpid(), interrupts.pop())
        return prepare(*arguments)

    monkeypatch.setattr(backends.TorchBackend, "prepare", interrupted)
    run = Run(functools.partial(releasing, backend="torch"))
    if not in_trial:
        run.backward()
        run.step()
    interrupts.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        (run.backward(), run.step())
    run.step()
    assert counts(run) == ([1, 1, 1] if in_trial else [1, 1, 2])


def test_it_follows_regrouping_and_warns_of_a_rate_that_comes_too_late():
    first, second = (nn.Parameter(torch.zeros(4)) for _ in range(2))
    optimizer = releasing([first, second], weight_decay=0)
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0})
    (first + second).sum().backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.warns(RuntimeWarning, match="too late"):
        optimizer.step()
    assert (first[0].item(), second.any()) == (pytest.approx(-1e-3), False)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("read", [torch.Tensor.detach, torch.no_grad()(torch.Tensor.clone)], ids=["detach", "no_grad"])
def test_recomputing_with_an_updated_weight_is_refused(reentrant, read):
    run = Run(releasing)
    first, _, head = run.params
    hidden = checkpoint(lambda x: (x @ read(head)).tanh(), randn((4, 12), 0) @ first, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="has already updated"):
        (hidden @ head).sum().backward()
    assert_same([param.detach() for param in run.params], [param.detach() for param in Run(releasing).params])
    assert type(head) is nn.Parameter


def test_hooks_may_read_an_updated_weight_and_segments_its_dtype():
    run, seen = after_the_trial(), []
    first, _, head = run.params
    hidden = checkpoint(lambda x: x.tanh() * torch.ones(12).type_as(head), first, use_reentrant=False)
    hidden.register_hook(lambda grad: seen.append(head.detach().clone()))
    (hidden @ head).sum().backward()
    assert_same(seen, [head.detach()])
