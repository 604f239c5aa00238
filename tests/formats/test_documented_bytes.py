import numpy as np
import pytest
import torch

import leanadam
from leanadam.formats import FORMATS
from support.documented_decoder import decode
from support.training import ROOT, give_gradients, make_params, run_python, train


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


def test_a_triton_kernel_decodes_8_bit_state_to_the_same_bits(tmp_path):
    """In Triton's interpreter, on the CPU: the format and its random stream need nothing that a GPU kernel lacks."""
    (param,) = make_params(shapes=[(19, 700)])
    optimizer = train(leanadam.AdamW8bit([param], seed=11), 3)
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    run_python(ROOT / "tests/support/triton_decoder.py", tmp_path / "state.pt", TRITON_INTERPRET="1")
    assert all(map(torch.equal, torch.load(tmp_path / "state.pt"), optimizer.moments(param)))
