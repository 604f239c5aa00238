import functools

import numpy as np
import pytest

import leanadam
from leanadam.formats import FORMATS
from support.documented_decoder import decode
from support.training import give_gradients, make_params


@pytest.mark.parametrize(
    ("rule", "state"),
    [*(("adam", state) for state in FORMATS), *(("lion", state) for state in ("fp32", "bf16", "int8"))],
)
def test_the_documented_decoder_reads_what_the_library_does(rule, state):
    params = make_params()
    factory = leanadam.Lion if rule == "lion" else functools.partial(leanadam.AdamW, amsgrad=True)
    optimizer = factory(params, state=state, seed=2**62 + 5)
    for step in range(3):
        give_gradients(params, step)
        params[0].grad[:, ::50] = 0
        optimizer.step()
    expected = optimizer.torch_state_dict()["state"]
    for number, entry in optimizer.state_dict()["state"].items():
        moments = decode(entry, params[number].shape, seed=2**62 + 5)
        assert moments.keys() == expected[number].keys() - {"step"}
        for name, values in moments.items():
            np.testing.assert_array_equal(values, expected[number][name].flatten().numpy(), err_msg=name)


@pytest.mark.parametrize("state", ["fp32", "bf16", "int8", "int4"])
def test_it_reads_factored_matrices_stacks_and_convolutions(state):
    params = make_params(shapes=[(17, 301), (3, 20, 72), (60, 8, 3, 3)])
    optimizer = leanadam.AdamWFactored(params, state=state, seed=5)
    for step in range(3):
        give_gradients(params, step)
        params[0].grad[:, ::50] = 0
        optimizer.step()
    for param, entry in zip(params, optimizer.state_dict()["state"].values(), strict=True):
        moments = decode(entry, param.shape, seed=5)
        for name, expected in zip(("exp_avg", "exp_avg_sq"), optimizer.moments(param), strict=True):
            np.testing.assert_array_equal(moments[name], expected.flatten().numpy(), err_msg=name)
