import pytest
import torch

import leanadam
from leanadam.formats import FORMATS
from support.training import assert_same, make_params, params_of, relative_error, snapshot, through_a_file, train


def copies(optimizer):
    return [torch.nn.Parameter(param.detach().clone()) for param in params_of(optimizer)]


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "fused": True}, {"maximize": True, "foreach": True}], ids=str
)
def test_a_torch_run_goes_on_here_and_back(name, options):
    reference = train(getattr(torch.optim, name)(make_params(), lr=0.01, weight_decay=0.1, **options), 3)
    ours = getattr(leanadam, name)(copies(reference))
    ours.load_state_dict(snapshot(reference))
    back = getattr(torch.optim, name)(copies(train(ours, 3, first=3)))
    back.load_state_dict(through_a_file(ours.torch_state_dict()))
    torch.testing.assert_close(params_of(train(back, 3, first=6)), params_of(train(reference, 6, first=3)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_torchs_moments_load_exactly_whatever_their_dtype_and_strides(dtype):
    params = make_params(dtype, [(8, 16, 6, 6)])
    params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
    reference = train(torch.optim.AdamW(params, eps=1e-3), 2)
    for state in ("fp32", "lossless"):
        ours = leanadam.AdamW(params, state=state)
        ours.load_state_dict(snapshot(reference))
        for moment, key in zip(ours.moments(params[0]), ("exp_avg", "exp_avg_sq"), strict=True):
            assert_same(moment, reference.state[params[0]][key].to(torch.promote_types(dtype, torch.float32)))


@pytest.mark.parametrize("state", FORMATS)
def test_torch_takes_the_same_next_step_from_any_format(state):
    ours = train(leanadam.AdamW(make_params(), state=state, lr=0.01), 3)
    theirs = torch.optim.AdamW(copies(ours))
    theirs.load_state_dict(ours.torch_state_dict())
    assert relative_error(params_of(train(theirs, 1, 3))[0], params_of(train(ours, 1, 3))[0]) < 1e-6


def test_a_schedulers_keys_and_parameter_names_go_through_a_checkpoint():
    source = leanadam.AdamW8bit(torch.nn.Linear(64, 64).named_parameters(), lr=0.5)
    torch.optim.lr_scheduler.LinearLR(source)
    target = leanadam.AdamW8bit(torch.nn.Linear(64, 64).parameters())
    target.load_state_dict(snapshot(train(source, 1)))
    assert target.param_groups[0]["initial_lr"] == 0.5
    assert [report.name for report in target.memory().tensors] == ["weight", "bias"]


def test_the_same_names_in_another_order_are_refused():
    named = list(zip("ab", make_params(shapes=[(4,), (4,)]), strict=True))
    with pytest.raises(ValueError, match="another order"):
        leanadam.AdamW(named[::-1]).load_state_dict(train(leanadam.AdamW(named), 1).state_dict())


def test_a_change_of_decay_is_not_silent():
    with pytest.warns(RuntimeWarning, match="L2 decay"):
        leanadam.AdamW(make_params()).load_state_dict(torch.optim.Adam(make_params(), weight_decay=0.1).state_dict())


def test_a_change_of_rule_is_not_silent():
    scaled, plain = train(leanadam.AdamWScale(make_params()), 1), leanadam.AdamW(make_params())
    with pytest.warns(RuntimeWarning, match="rms_scaled"):
        plain.load_state_dict(scaled.state_dict())
    assert plain.param_groups[0]["rule"] == "adam"
    with pytest.warns(RuntimeWarning, match="other steps"):
        scaled.torch_state_dict()
