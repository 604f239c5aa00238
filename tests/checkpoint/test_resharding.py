"""Real processes on gloo, FSDP2, and the stock `torch.distributed.checkpoint`."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import leanadam
from support import sharded_run
from support.training import ROOT, assert_same, relative_error, run_python


def leg(folder, ranks, first):
    run_python(ROOT / "tests/support/sharded_run.py", folder, ranks, first)
    return torch.load(folder / "results.pt")


def alone(name, folder=None):
    model = sharded_run.make_model(name)
    optimizer = sharded_run.make_optimizer(name, model)
    if folder:
        sharded_run.resume(model, optimizer, folder / name)
    sharded_run.take_steps(model, optimizer, range(2 if folder else 0, 4))
    return sharded_run.results(model, optimizer)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_run_saved_on_two_ranks_resumes_on_two_three_and_one(tmp_path):
    unbroken = leg(tmp_path, 2, 0)
    assert_same(leg(tmp_path, 2, 2), unbroken)
    on_three = leg(tmp_path, 3, 2)

    for name in sharded_run.CONFIGURATIONS:
        expected = alone(name)
        for actual in (unbroken[name], on_three[name], alone(name, tmp_path)):
            # Flat blocks start afresh in each shard, so there the rounding differs.
            budget = {"int8": 0.03, "int4": 0.5}.get(name)
            assert_same(actual[: -1 if budget else None], expected[: -1 if budget else None], name)
            for ours, theirs in zip(actual[-1], expected[-1], strict=True):
                assert relative_error(ours, theirs) <= (budget or 0)

    saved = dcp.FileSystemReader(tmp_path / "int8").read_metadata().state_dict_metadata
    matrix = [each for key, each in saved.items() if key.startswith("optimizer.state.0.0.") and hasattr(each, "size")]
    assert 2 < sum(each.size.numel() * each.properties.dtype.itemsize for each in matrix) / (67 * 301) < 2.1


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("saved", "live"), [("int8", "fp8"), ("fp32", "bf16"), ("lossless", "lossless_bf16")])
def test_a_template_of_another_format_is_an_error(tmp_path, saved, live):
    model = sharded_run.make_model("int8")
    source, target = (leanadam.AdamW(model.parameters(), state=state) for state in (saved, live))
    sharded_run.take_steps(model, source, range(2))
    dcp.save(sharded_run.dcp_state(model, source), checkpoint_id=tmp_path)
    with pytest.raises((ValueError, dcp.CheckpointException), match=r"Missing key|torch\.distributed\.checkpoint"):
        sharded_run.resume(model, target, tmp_path)
