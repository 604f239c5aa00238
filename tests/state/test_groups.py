"""Law 2 for `param_groups`, and for the parameters and gradients in them."""

import numpy as np
import pytest
import torch

import leanadam
from support.cases import COMPILED_BACKENDS, build
from support.training import assert_same, make_params, params_of, snapshot, train


@pytest.mark.parametrize("use", ["step", "state_dict", "memory", "load"])
def test_a_group_that_lacks_our_keys_takes_the_defaults(use):
    optimizer, expected = (leanadam.AdamW8bit(make_params(), lr=0.1, seed=3) for _ in range(2))
    optimizer.param_groups = [{"params": params_of(optimizer), "lr": 0.1, "foreach": None}]
    if use == "load":
        optimizer.load_state_dict(expected.state_dict())
    elif use != "step":
        getattr(optimizer, use)()
    assert_same(*(snapshot(train(each, 2))["state"] for each in (optimizer, expected)))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn, torch.complex64])
def test_a_frozen_parameter_may_be_anything(dtype):
    def with_base():
        bases = [torch.zeros(64, 64).to(dtype), torch.zeros(4, device="meta"), torch.eye(3).to_sparse()]
        return leanadam.AdamW8bit([*make_params(), *bases])

    def step(optimizer):
        for param in params_of(optimizer)[:3]:
            param.grad = torch.ones_like(param)
        optimizer.step()
        return optimizer.state_dict()

    first, second = with_base(), with_base()
    assert len(first.memory().tensors) == 3
    second.load_state_dict(step(first))
    assert_same(step(second)["state"], step(first)["state"])


def test_numbers_from_numpy_and_options_that_a_step_refused_are_saved():
    optimizer = train(leanadam.AdamW8bit(make_params()), 1)
    optimizer.param_groups[0].update(lr=np.float32(0.5), betas=(np.float64(1.5), 0.9), ramp=np.arange(2))
    with pytest.raises(ValueError, match="beta"):
        optimizer.step()
    saved = snapshot(optimizer)  # through `weights_only=True`
    assert [saved["param_groups"][0][key] for key in ("lr", "betas", "ramp")] == [0.5, (1.5, 0.9), [0, 1]]
    assert len(saved["state"]) == 3


def in_groups(names, key):
    params = make_params(shapes=[(4, 4)] * len(names))
    pairs = zip(names, params, strict=True)
    return leanadam.AdamW(
        [{"params": [pair]} if key == "param_names" else {"params": [pair[1]], key: pair[0]} for pair in pairs]
    )


@pytest.mark.parametrize("key", ["param_names", "name"])
def test_names_that_changed_places_are_refused_and_other_names_are_not(key):
    checkpoint = snapshot(train(in_groups("qkv", key), 1))
    for names in ("kqv", "kqx", "vqk"):
        optimizer = in_groups(names, key)
        with pytest.raises(ValueError, match="another order"):
            optimizer.load_state_dict(checkpoint)
        assert not optimizer.state
    for names in ("abc", "kvw"):
        (optimizer := in_groups(names, key)).load_state_dict(checkpoint)
        assert_same(snapshot(optimizer)["state"], checkpoint["state"])


GRADIENTS = {
    "negated lazily": lambda values: torch._neg_view(-values),
    "zeros with no memory": lambda values: torch._efficientzerotensor(values.shape),
    "expanded": lambda values: values[:1].expand_as(values),
    "part of a graph": lambda values: values.requires_grad_() * 1,
}


@pytest.mark.parametrize("backend", COMPILED_BACKENDS[:2])
@pytest.mark.parametrize("kind", GRADIENTS)
def test_a_gradient_is_read_as_torch_reads_it(kind, backend):
    runs = [train(build(leanadam.AdamW8bit, make_params(), backend, max_grad_norm=1.0), 1) for _ in range(2)]
    for odd, usual in zip(*map(params_of, runs), strict=True):
        odd.grad = GRADIENTS[kind](odd.grad)
        usual.grad = torch.empty_like(usual).copy_(odd.grad.detach())
    for optimizer in runs:
        optimizer.step()
    assert_same(*map(snapshot, runs))


@pytest.mark.parametrize(
    "change", [{"weights": "auto"}, {"weights": "exact"}, {"state": "int4"}, {"amsgrad": True}], ids=str
)
def test_a_checkpoint_between_a_change_of_options_and_the_next_step_resumes_exactly(change):
    live = train(leanadam.AdamW(make_params(torch.bfloat16), state="int8", weights="kahan"), 2)
    live.param_groups[0].update(change)
    saved = snapshot(live)
    resumed = leanadam.AdamW(
        map(torch.nn.Parameter, saved["weights"]), **{"state": "int8", "weights": "kahan", **change}
    )
    resumed.load_state_dict(saved)
    assert_same(*(snapshot(train(each, 2, first=2)) for each in (resumed, live)))
