"""Law 3: resume is exact."""

import pytest
import torch

import leanadam
from leanadam.formats import FORMATS
from support.cases import pairwise
from support.training import assert_same, make_params, params_of, relative_error, run_python, snapshot, train

RESUME = """
import sys, torch
saved = torch.load(sys.argv[1], weights_only=True)
assert "leanadam" not in sys.modules

from support.cases import pairwise
from support.training import snapshot, train
torch.manual_seed(1234)
results = []
for case, checkpoint in zip(pairwise(), saved, strict=True):
    optimizer = case.build([torch.nn.Parameter(each) for each in checkpoint.pop("weights")])
    optimizer.load_state_dict(checkpoint)
    results.append(snapshot(train(optimizer, 2, first=3)))
torch.save(results, sys.argv[1])
"""

# The error of one rounding to each format, relative to the whole tensor.
ROUNDING = {
    "fp32": 0,
    "lossless": 0,
    "fp16": 1e-3,
    "bf16": 5e-3,
    "lossless_bf16": 5e-3,
    "int8": 0.03,
    "fp8": 0.06,
    "int4": 0.5,
}


def test_a_new_process_goes_on_bit_for_bit(tmp_path):
    runs = [train(case.build(make_params(case.dtype), lr=0.01, seed=7), 3) for case in pairwise()]
    torch.save([snapshot(run) for run in runs], tmp_path / "runs.pt")
    run_python("-c", RESUME, tmp_path / "runs.pt")
    for case, run, resumed in zip(pairwise(), runs, torch.load(tmp_path / "runs.pt"), strict=True):
        assert_same(resumed, snapshot(train(run, 2, first=3)), str(case))


def test_loading_rewinds_an_optimizer_that_has_gone_further(case):
    optimizer = train(case.build(make_params(case.dtype)), 2)
    checkpoint = snapshot(optimizer)
    expected = snapshot(train(optimizer, 2, first=2))
    optimizer.load_state_dict(checkpoint)
    for param, saved in zip(params_of(optimizer), checkpoint["weights"], strict=True):
        param.data.copy_(saved)
    assert_same(snapshot(train(optimizer, 2, first=2)), expected)


def test_a_checkpoint_names_its_format_and_has_the_one_set_of_group_keys(case):
    checkpoint = snapshot(train(case.build(make_params(case.dtype)), 1))
    shared = {"params", "lr", "weight_decay", "maximize", "rule", "state", "weights", "block_size", "seed"}
    adam = {"betas", "eps", "amsgrad", "decoupled_weight_decay", "bias_correction"}
    adam |= {"factor_embeddings"} if case.is_factored else set()
    muon = {"momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn", "stacked", "transposed"}
    expected = [muon, adam] if case.is_muon else [{"betas"}] if case.is_lion else [adam]
    assert [set(group) for group in checkpoint["param_groups"]] == [shared | own for own in expected]
    assert len({entry["stream"] for entry in checkpoint["state"].values()}) == 3
    for entry in checkpoint["state"].values():
        assert (entry["version"], entry["step"].shape) == (1, ())
        assert all(type(entry[mark]) is int for mark in ("format", "weights", "block_size"))


@pytest.mark.parametrize("saved", FORMATS)
@pytest.mark.parametrize("live", FORMATS)
def test_any_format_loads_into_any_other(saved, live):
    source = train(leanadam.AdamW(make_params(), state=saved, block_size=64, amsgrad=True, lr=0.02, seed=3), 4)
    target = leanadam.AdamW(make_params(), state=live)
    target.load_state_dict(snapshot(source))

    group = target.param_groups[0]
    assert [group[key] for key in ("lr", "seed", "amsgrad", "state", "block_size")] == [0.02, 3, True, live, None]
    assert [report.format for report in target.memory().tensors] == [live, live, "fp32"]
    before, after = (each.torch_state_dict()["state"] for each in (source, target))
    for number, entry in before.items():
        for key in entry:
            assert relative_error(after[number][key], entry[key]) <= ROUNDING[live], key
    assert all(param.isfinite().all() for param in params_of(train(target, 1, first=4)))
