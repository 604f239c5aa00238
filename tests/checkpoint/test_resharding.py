"""Real processes on gloo, and the stock `torch.distributed.checkpoint`."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import leanadam
from support import sharded_runs
from support.ranks import on_ranks
from support.sharded_runs import ALIGNED, FORMS, UNALIGNED, leg, legs
from support.training import assert_same, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# Where blocks move, the same values are rounded on another grid.
_REBLOCKED = {"int8": 0.03, "int4": 0.5, "fp8": 0.15, "fp16": 0.002, "lion": 0.05}


def assert_alike(actual, expected, reblocked=1):
    """The same bits, but for block formats in the last `reblocked` parameters."""
    for name, params in expected.items():
        exact = len(params) - reblocked * (name in _REBLOCKED)
        assert_same(actual[name][:exact], params[:exact], name)
        for ours, theirs in zip(actual[name][exact:], params[exact:], strict=True):
            assert max(map(relative_error, ours, theirs)) <= _REBLOCKED[name], name


def assert_alike_by_columns(actual, expected, reblocked=0):
    """Without blocks to mark the rows, a shard of columns draws other random bits than the whole would."""
    other_bits = {"lossless_bf16", "on disk", "scaled"}
    assert_alike(actual, {name: each for name, each in expected.items() if name not in other_bits}, reblocked)
    for name in other_bits & set(expected):
        assert max(map(relative_error, actual[name][0], expected[name][0])) < 0.01, name


def on(ranks, *calls):
    first, *others = on_ranks(ranks, legs, *calls)
    assert_same(others, [first] * len(others))
    return first


def folders(tmp_path, *names):
    for name in names:
        (tmp_path / name).mkdir()
    return [tmp_path / name for name in names]


def test_rows_go_from_any_number_of_ranks_to_any_other(tmp_path):
    one, two = folders(tmp_path, "one", "two")
    alone = leg(None, save_in=one)
    rows = {"split": "rows"}
    unbroken, resumed, from_one = on(
        2, rows | {"save_in": two}, rows | {"resume_from": two}, rows | {"resume_from": one}
    )
    assert_same(resumed, unbroken)
    for actual in (unbroken, from_one, leg(None, resume_from=two), *on(3, rows, rows | {"resume_from": two})):
        assert_alike(actual, alone)

    saved = dcp.FileSystemReader(two / "int8").read_metadata().state_dict_metadata
    matrix = [each for key, each in saved.items() if key.startswith("optimizer.state.0.0.") and hasattr(each, "size")]
    assert 2 < sum(each.size.numel() * each.properties.dtype.itemsize for each in matrix) / (67 * 301) < 2.1


@pytest.mark.parametrize("form", [form for form in FORMS if form != "sharded"])
def test_every_form_of_checkpoint_resumes(tmp_path, form):
    rows = {"split": "rows", "form": form}
    unbroken, resumed = on(2, rows | {"save_in": tmp_path}, rows | {"resume_from": tmp_path})
    assert_same(resumed, unbroken)
    assert_alike(leg(None, resume_from=tmp_path, form="full" if form == "broadcast" else form), unbroken)


def test_columns_keep_every_bit_where_blocks_stay_whole(tmp_path):
    columns, rows = folders(tmp_path, "columns", "rows")
    by_columns, by_rows = ({"split": split, "shapes": ALIGNED} for split in ("columns", "rows"))
    runs = on(
        2,
        by_columns | {"save_in": columns},
        by_rows | {"resume_from": columns},
        by_rows | {"save_in": rows},
        by_columns | {"resume_from": rows},
    )
    for actual in (*runs, leg(None, ALIGNED, resume_from=columns)):
        assert_alike_by_columns(actual, leg(None, ALIGNED))


def test_hybrid_and_two_dimensional_meshes(tmp_path):
    (hybrid,) = folders(tmp_path, "hybrid")
    both = {"split": "both", "shapes": ALIGNED}
    replicated, saved = both | {"split": "hybrid"}, {"resume_from": hybrid}
    runs = on(4, replicated | {"save_in": hybrid}, replicated | saved, both, both | saved)
    assert_same(runs[:2], [alone := leg(None, ALIGNED)] * 2)
    for actual in runs[2:]:
        assert_alike_by_columns(actual, alone)


def test_columns_that_cut_blocks_resume_exactly_and_reshard_closely(tmp_path):
    columns = {"split": "columns", "shapes": UNALIGNED}
    unbroken, resumed = on(2, columns | {"save_in": tmp_path}, columns | {"resume_from": tmp_path})
    assert_same(resumed, unbroken)
    for actual in (unbroken, *on(3, columns | {"resume_from": tmp_path})):
        assert_alike_by_columns(actual, leg(None, UNALIGNED), reblocked=1)

    # To whole blocks, whose scales have another shape, it goes through one file.
    dcp_to_torch_save(tmp_path / "int8", tmp_path / "whole.pt")
    whole, model = torch.load(tmp_path / "whole.pt"), sharded_runs.make_model("int8", shapes=UNALIGNED)
    optimizer = sharded_runs.make_optimizer("int8", model)
    model.load_state_dict(whole["model"])
    optimizer.load_state_dict(whole["optimizer"])
    sharded_runs.take_steps(model, optimizer, range(2, 4))
    assert_alike({"int8": sharded_runs.results(model, optimizer)}, {"int8": unbroken["int8"]})


@pytest.mark.parametrize(("split", "shapes"), [("rows", ((1001, 7),)), ("columns", UNALIGNED)])
def test_encoding_anew_moves_a_moment_by_one_step_at_most(tmp_path, split, shapes):
    run = {"split": split, "shapes": shapes, "last": 2}
    (saved,), (loaded,) = on(2, run | {"save_in": tmp_path}), on(3, run | {"resume_from": tmp_path})
    ((_, exp_avg, exp_avg_sq),), ((_, new_exp_avg, new_exp_avg_sq),) = saved["int8"], loaded["int8"]
    assert not torch.equal(new_exp_avg_sq, exp_avg_sq)
    # The widest steps that a block can have: an eighth of the value, and 1/127 of the greatest ratio.
    assert (new_exp_avg_sq / exp_avg_sq).log2().abs().max() <= torch.tensor(1.125).log2()
    # The first moment is stored over the second's rough root, and so takes its part of that one's step too.
    ratio, new_ratio = exp_avg / exp_avg_sq.sqrt(), new_exp_avg / new_exp_avg_sq.sqrt()
    slack = (ratio * (new_exp_avg_sq / exp_avg_sq - 1)).abs() / 4
    assert ((new_ratio - ratio).abs() - slack).max() <= ratio.abs().max() / 127


def load_whole_checkpoints(folder):
    everything = {}
    for name in sharded_runs.CONFIGURATIONS:
        model = sharded_runs.make_model(name, "rows")
        optimizer = sharded_runs.make_optimizer(name, model)
        optimizer.load_state_dict(torch.load(folder / name, mmap=True))
        everything[name] = [moments for _, *moments in sharded_runs.results(model, optimizer)]
    return everything


def test_a_single_process_file_loads_into_shards(tmp_path):
    expected = {}
    for name in sharded_runs.CONFIGURATIONS:
        model = sharded_runs.make_model(name)
        sharded_runs.take_steps(model, optimizer := sharded_runs.make_optimizer(name, model), range(2))
        torch.save(optimizer.state_dict(), tmp_path / name)
        expected[name] = [moments for _, *moments in sharded_runs.results(model, optimizer)]
    assert_alike(on_ranks(3, load_whole_checkpoints, tmp_path)[0], expected)


@pytest.mark.parametrize(("saved", "live"), [("int8", "fp8"), ("fp32", "bf16"), ("lossless", "lossless_bf16")])
def test_a_flattened_template_of_another_format_is_an_error(tmp_path, saved, live):
    model = sharded_runs.make_model("int8")
    source, target = (leanadam.AdamW(model.parameters(), state=state) for state in (saved, live))
    sharded_runs.take_steps(model, source, range(2))
    sharded_runs.save(model, source, tmp_path, "flattened")
    with pytest.raises((ValueError, dcp.CheckpointException), match=r"Missing key|torch\.distributed\.checkpoint"):
        sharded_runs.resume(model, target, tmp_path, "flattened")
