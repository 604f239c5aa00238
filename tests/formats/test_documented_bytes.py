import numpy as np
import pytest

import leanadam
from leanadam.formats import FORMATS
from support.documented_decoder import decode
from support.training import give_gradients, make_params


@pytest.mark.parametrize("state", FORMATS)
def test_the_documented_decoder_reads_what_the_library_does(state):
    params = make_params()
    optimizer = leanadam.AdamW(params, state=state, amsgrad=True, seed=2**62 + 5)
    for step in range(3):
        give_gradients(params, step)
        params[0].grad[:, ::50] = 0
        optimizer.step()
    expected = optimizer.torch_state_dict()["state"]
    for number, entry in optimizer.state_dict()["state"].items():
        moments = decode(entry, params[number].shape, seed=2**62 + 5)
        assert len(moments) == 3
        for name, values in moments.items():
            np.testing.assert_array_equal(values, expected[number][name].flatten().numpy(), err_msg=name)
