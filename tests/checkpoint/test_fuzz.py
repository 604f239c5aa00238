"""Whatever a checkpoint holds, it is refused with the optimizer unchanged, or it can be stepped and saved again."""

import copy

import pytest
import torch

import leanadam
from support.damaged_checkpoints import fuzz_loader
from support.training import make_params, train


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_loader_on_damaged_checkpoints(request):
    outcomes = fuzz_loader(20_000 if request.config.getoption("full") else 1200)
    assert min(outcomes["refused"], outcomes["loaded"]) > 100, outcomes


def test_a_size_that_is_only_claimed_is_refused():
    optimizer = train(leanadam.AdamW8bit(make_params()), 1)
    checkpoint = copy.deepcopy(optimizer.state_dict())
    checkpoint["state"][0]["exp_avg_int8"] = torch.zeros(1, dtype=torch.uint8).expand(17, 301)
    with pytest.raises(ValueError, match="claims 5,117 elements"):
        optimizer.load_state_dict(checkpoint)
