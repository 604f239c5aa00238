"""Law 9: refusals come first and say why."""

import pytest
import torch

import leanadam
from support.training import assert_same, give_gradients, make_params, params_of, snapshot, train


@pytest.mark.parametrize("steps", [0, 2])
def test_a_sparse_gradient_stops_the_step_before_anything_changes(case, steps):
    params = make_params(case.dtype)
    optimizer = train(case.build(params), steps)
    before = snapshot(optimizer)
    give_gradients(params, 2)
    params[-1].grad = params[-1].grad.to_sparse()
    with pytest.raises(RuntimeError, match=r"parameter 2.*sparse gradients.*SparseAdam"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_a_complex_parameter_is_refused_by_name():
    named = [("real", make_params()[0]), ("phase", torch.nn.Parameter(torch.ones(3, dtype=torch.complex64)))]
    optimizer = leanadam.AdamW8bit(named)
    with pytest.raises(RuntimeError, match=r"phase.*complex64"):
        train(optimizer, 1)
    assert not optimizer.state
    assert_same(named[0][1], make_params()[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "learning rate"),
        ({"lr": torch.nan}, "learning rate"),
        ({"lr": torch.ones(2)}, "one element"),
        ({"lr": "1e-4"}, "YAML"),
        ({"betas": (0.9, 1.0)}, "index 1"),
        ({"betas": 0.9}, "two numbers"),
        ({"eps": -1}, "epsilon"),
        ({"weight_decay": -1}, "weight_decay"),
        ({"amsgrad": "false"}, "True or False"),
        ({"state": "in8"}, "Did you mean 'int8'"),
        ({"weights": "stochastc"}, "Did you mean 'stochastic'"),
        ({"block_size": 100}, "multiple of 32"),
        ({"block_size": 4096}, "32 to 2048"),
        ({"seed": -1}, "seed"),
        ({"state": "int4", "betas": (0.995, 0.999)}, "beta1 of at most"),
        ({"capturable": "yes"}, "capturable"),
        ({"differentiable": True}, "differentiable"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_wherever_it_is_given(options, message):
    with pytest.raises(ValueError, match=message):
        leanadam.AdamW(make_params(), **options)
    optimizer = leanadam.AdamW(make_params())
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": make_params(), **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("options", [{"backend": "cuda"}, {"max_grad_norm": 0}, {"max_grad_norm": -1}], ids=str)
def test_a_bad_optimizer_option_is_refused_and_groups_cannot_have_it(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        leanadam.AdamW(make_params(), **options)
    with pytest.raises(ValueError, match="pass it to the optimizer"):
        leanadam.AdamW([{"params": make_params(), **options}])


def test_an_option_spoiled_in_a_later_group_stops_the_whole_step():
    optimizer = train(leanadam.AdamW8bit([{"params": [param]} for param in make_params()]), 1)
    before = snapshot(optimizer)
    optimizer.param_groups[-1]["lr"] = torch.nan
    with pytest.raises(ValueError, match="learning rate"):
        optimizer.step()
    optimizer.param_groups[-1]["lr"] = 1e-3
    assert_same(snapshot(optimizer), before)


def test_a_forced_backend_that_cannot_run_raises():
    optimizer = leanadam.AdamW([*make_params(), *make_params(torch.float64)], backend="native")
    with pytest.raises(RuntimeError, match=r"float64.*backend='auto'"):
        train(optimizer, 1)
    assert not optimizer.state


def test_a_resized_parameter_is_refused():
    optimizer = train(leanadam.AdamW8bit(make_params()), 1)
    params_of(optimizer)[1].data = torch.zeros(700, 7)
    first = params_of(optimizer)[0].clone()
    with pytest.raises(ValueError, match=r"parameter 1.*has shape"):
        train(optimizer, 1)
    assert_same(params_of(optimizer)[0], first)


def changed_entry(**changes):
    def change(checkpoint):
        entry = checkpoint["state"][1]
        entry.update({key: value(entry[key]) if callable(value) else value for key, value in changes.items()})

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (changed_entry(version=2), "newer leanadam.*upgrade"),
        (changed_entry(format=99), "newer leanadam"),
        (changed_entry(format=1), "block_size|keys"),
        (changed_entry(weights=3), "compensation"),
        (changed_entry(exp_avg=torch.ones(601, 7)), "exp_avg.*other options"),
        (changed_entry(block_size=64), "shape"),
        (changed_entry(block_size=2**40), "block_size"),
        (changed_entry(stream=None), "stream"),
        (changed_entry(step=torch.tensor(-1)), "step"),
        (changed_entry(step=1.5), "whole number"),
        (changed_entry(exp_avg_int8=lambda codes: codes[1:]), "another model"),
        (changed_entry(exp_avg_int8=lambda codes: codes.float()), "cast"),
        (changed_entry(exp_avg_int8=lambda codes: codes.to("meta")), "meta"),
        (changed_entry(exp_avg_int8="text"), "not a tensor"),
        (changed_entry(scales=lambda scales: scales | 0x7FFFFFFF), "non-finite scale"),
        (lambda checkpoint: checkpoint["state"][1].pop("scales"), "keys"),
        (lambda checkpoint: checkpoint["state"].update({1: 5}), "not a dict"),
        (lambda checkpoint: checkpoint["state"].update({9: {}}), "in no group"),
        (lambda checkpoint: checkpoint["state"].update({1: {"step": 1, "state1": torch.zeros(1)}}), "bitsandbytes"),
        (
            lambda checkpoint: checkpoint["state"].pop(checkpoint["param_groups"][0]["params"].pop()),
            r"\[2\] parameters.*\[3\]",
        ),
        (lambda checkpoint: checkpoint["param_groups"][0].update(betas=(2, 2)), "beta"),
        (lambda checkpoint: checkpoint.update(torch.optim.SGD(make_params()).state_dict()), "not an Adam"),
        (lambda checkpoint: checkpoint.update(train(torch.optim.Adamax(make_params()), 1).state_dict()), "exp_inf"),
        (lambda checkpoint: checkpoint.pop("param_groups"), "optimizer's state dict"),
        (lambda checkpoint: checkpoint.pop("state"), "damaged"),
    ],
)
def test_a_bad_checkpoint_leaves_the_optimizer_as_it_was(damage, message):
    checkpoint = snapshot(train(leanadam.AdamW8bit(make_params(), lr=0.5), 3))
    damage(checkpoint)
    optimizer = train(leanadam.AdamW8bit(make_params()), 1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_same(snapshot(optimizer), before)


def test_capturable_changes_nothing_on_the_cpu():
    runs = [leanadam.AdamWCompressed(make_params(), max_grad_norm=0.5, capturable=each) for each in (True, False)]
    assert_same(*(snapshot(train(optimizer, 2)) for optimizer in runs))


def test_a_step_is_not_captured_in_a_graph_unless_it_is_capturable(monkeypatch):
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        train(leanadam.AdamW(make_params()), 1)
