"""`announce=True`. The adapters' and the engines' tests check that it is shown there."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import leanadam


def train(model, optimizer, steps=3):
    for _ in range(steps):
        model(torch.ones(2, 128, dtype=model[0].weight.dtype)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def network(dtype=torch.float32):
    return torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.Linear(256, 4)).to(dtype)


@pytest.mark.parametrize("gradients", ["keep", "offload", "release"])
def test_one_line_says_what_runs_and_what_it_saves(gradients, caplog):
    model = network(torch.bfloat16)
    optimizer = leanadam.AdamW8bit(model.parameters(), announce=True, gradients=gradients, backend="torch")
    assert not caplog.messages
    train(model, optimizer, steps=1)
    mode = "" if gradients == "keep" else f", gradients {gradients}"
    assert caplog.messages == [
        f"leanadam runs AdamW8bit: state int8 (4% fp32), weights stochastic, backend torch, placement device{mode}. "
        "Its state for 34,052 parameters takes 77.9 kB: 194.5 kB less than fp32 Adam's."
    ]
    train(model, optimizer)
    assert len(caplog.messages) == 1


def test_it_claims_no_saving_that_there_is_not(caplog, tmp_path):
    model = network()
    train(model, leanadam.AdamW(model.parameters(), announce=True, placement="disk", offload_dir=tmp_path))
    assert "of it on the disk: as much as fp32 Adam's." in caplog.text


def test_nothing_is_said_unasked_or_of_an_optimizer_that_has_not_trained(caplog):
    model = network()
    train(model, leanadam.AdamW8bit(model.parameters()))
    optimizer = leanadam.AdamW8bit(model.parameters(), announce=True)
    optimizer.step()
    get_optimizer_state_dict(model, optimizer)
    assert optimizer.state
    assert not caplog.messages
    train(model, optimizer)
    assert len(caplog.messages) == 1


def test_a_trainer_with_an_optimizer_for_each_parameter_gets_one_line_for_them_all(caplog):
    model = torch.nn.Sequential(*network(), torch.nn.Linear(4, 4))
    train(model, leanadam.AdamW8bit(model.parameters(), announce=True))
    optimizers = {param: leanadam.AdamW8bit([param], announce=True) for param in model.parameters()}
    _never_used = leanadam.AdamW8bit(model.parameters(), announce=True)
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda param: optimizers[param].step())
    model(torch.ones(2, 128)).sum().backward()
    whole, parts = caplog.messages
    assert parts == whole.replace("runs", "runs 6 of").replace("Its", "Their")
