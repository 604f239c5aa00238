"""Loads through `torch.distributed.checkpoint`, which fills a state dict that the live optimizer gives it."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.utils._pytree import tree_leaves, tree_leaves_with_path

import leanadam
from support import sharded_runs
from support.ranks import on_ranks
from support.sharded_runs import ALIGNED, SHAPES, UNALIGNED, make_model, make_optimizer, take_steps
from support.training import assert_same, relative_error, snapshot, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize("steps", [0, 1], ids=["new", "used"])
@pytest.mark.parametrize("given", ["itself", "its state dict"])
@pytest.mark.parametrize("name", ["int4", "lossless", "on disk"])
def test_dcp_takes_the_optimizer_itself_or_its_state_dict(tmp_path, name, given, steps):
    models = make_model(name), make_model(name)
    saver, loader = (make_optimizer(name, model) for model in models)
    take_steps(models[0], saver, range(3))
    take_steps(models[1], loader, range(steps))
    if given == "its state dict":
        dcp.save({"optimizer": saver.state_dict()}, checkpoint_id=tmp_path)
        dcp.load(state := {"optimizer": loader.state_dict()}, checkpoint_id=tmp_path)
        loader.load_state_dict(state["optimizer"])
    else:
        dcp.save({"optimizer": saver}, checkpoint_id=tmp_path)
        dcp.load({"optimizer": loader}, checkpoint_id=tmp_path)
    models[1].load_state_dict(models[0].state_dict())
    for model, optimizer in zip(models, (saver, loader), strict=True):
        take_steps(model, optimizer, [3])
    assert_same(snapshot(loader), snapshot(saver))


def test_a_new_optimizers_state_dict_is_empty_until_dcp_fills_it_whatever_was_saved(tmp_path):
    model = make_model("int8")
    take_steps(model, saver := torch.optim.AdamW(model.parameters(), amsgrad=True), range(2))
    saver.state["a wrapper's"] = torch.ones(2)
    dcp.save(saver.state_dict(), checkpoint_id=tmp_path)
    state = copy.deepcopy((loader := leanadam.AdamW(model.parameters())).state_dict())
    assert state["state"] == through_a_file(state)["state"] == loader.state == {}
    dcp.load(state, checkpoint_id=tmp_path)
    loader.load_state_dict(state)
    for key, entry in saver.state.items():
        torch.testing.assert_close(loader.state[key], entry, rtol=0, atol=0, check_dtype=False)


def test_a_new_optimizers_groups_are_plain_dicts_and_its_state_dict_is_a_pytree():
    state = make_optimizer("int8", make_model("int8")).state_dict()
    for each in (state, through_a_file(state), copy.deepcopy(state)):
        assert [type(group) for group in each["param_groups"]] == [dict]
    assert [leaf for _, leaf in tree_leaves_with_path(state)] == tree_leaves(state)


@pytest.mark.parametrize("form", ["flattened", "copied"])
def test_a_load_warns_if_pytorch_asks_only_for_the_state_that_a_used_optimizer_has(tmp_path, form):
    model = make_model("int8")
    take_steps(model, saver := make_optimizer("int8", model), [0])
    loader, model[0][0].grad = make_optimizer("int8", model), torch.ones_like(model[0][0])
    loader.step()
    with pytest.warns(RuntimeWarning, match="3 of the parameters got no state.*new optimizer"):
        reload(model, saver, loader, tmp_path, form)


def test_state_that_was_saved_under_other_keys_is_not_passed_over(tmp_path):
    model = make_model("int8")
    take_steps(model, saver := make_optimizer("int8", model), [0])
    dcp.save(get_optimizer_state_dict(model, saver), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="load it through that too"):
        dcp.load(make_optimizer("int8", model).state_dict(), checkpoint_id=tmp_path)
    renamed = torch.nn.Sequential(torch.nn.ParameterDict(zip("012x", model.parameters(), strict=True)))
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*0\.x"):
        dcp.load(get_optimizer_state_dict(renamed, make_optimizer("int8", renamed)), checkpoint_id=tmp_path)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_held_state_dict_of_lossless_state_follows_the_steps(mode):
    model = make_model("lossless")
    take_steps(model, optimizer := make_optimizer("lossless", model), [0])
    held = optimizer.state_dict()
    with mode():
        take_steps(model, optimizer, [1, 2])
    assert_same(through_a_file(held), through_a_file(optimizer.state_dict()))


def test_a_checkpoint_of_the_live_layout_is_read_into_the_live_tensors(tmp_path):
    model = make_model("int8")
    take_steps(model, optimizer := make_optimizer("int8", model), [0])
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    codes = optimizer.state[model[0][0]]["exp_avg_int8"]
    assert any(each is codes for each in tree_leaves(state))
    assert_same(through_a_file(state)["state"], state["state"])


def test_a_load_restores_state_while_gradients_are_held_and_refuses_another_name(tmp_path):
    model = make_model("int8")
    take_steps(model, saver := make_optimizer("int8", model), [0])
    dcp.save({"optimizer": get_optimizer_state_dict(model, saver)}, checkpoint_id=tmp_path)
    loader, model[0][0].grad = make_optimizer("int8", model), torch.ones_like(model[0][0])
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"other": get_optimizer_state_dict(model, loader)}, checkpoint_id=tmp_path)
    dcp.load(state := {"optimizer": get_optimizer_state_dict(model, loader)}, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, loader, state["optimizer"])
    assert_same(loader.state_dict()["state"], saver.state_dict()["state"])


def ours(**options):
    return functools.partial(leanadam.AdamW, **options)


# Each with the error that the loader's format may add to a moment.
CONVERSIONS = {
    "from torch": (torch.optim.AdamW, ours(state="int8"), 0.03),
    "to fewer bits": (ours(state="int8"), ours(state="int4"), 0.5),
    "to another block size": (ours(state="int8", block_size=64), ours(state="int8", block_size=128), 0.03),
    "to a narrower dtype": (ours(state="fp32"), ours(state="bf16"), 0.01),
    "to lossless": (ours(state="fp8", amsgrad=True), ours(state="lossless"), 0),
    "to the cpu": (ours(state="bf16"), ours(state="bf16", placement="cpu", cpu_threads=1), 0),
    "from the cpu": (ours(state="bf16", placement="cpu", cpu_threads=1), ours(state="bf16"), 0),
}
LAYOUTS = [("rows", SHAPES, form) for form in ("sharded", "full", "broadcast")]
LAYOUTS += [("columns", ALIGNED + UNALIGNED, "sharded")]
# torch 2.8 gets uneven shards of columns wrong in this form, for its own AdamW too.
LAYOUTS += [("columns", ALIGNED + UNALIGNED * (torch.__version__ >= "2.9"), "broadcast")]


def convert_on_shards(folder):
    outcomes = []
    for split, shapes, form in LAYOUTS:
        for name, (make_saver, make_loader, _) in CONVERSIONS.items():
            model, path = make_model("scaled", split, shapes), folder / f"{split} {form} {name}"
            take_steps(model, saver := make_saver(model.parameters(), lr=0.02), range(2))
            saved = saver.state_dict()["state"].values() if name == "from torch" else ()
            expected = [[each[key].full_tensor() for key in ("exp_avg", "exp_avg_sq")] for each in saved]
            expected = expected or [moments for _, *moments in sharded_runs.results(model, saver)]
            sharded_runs.save(model, saver, path, form)
            dist.barrier()
            sharded_runs.resume(model, loader := make_loader(model.parameters()), path, form)
            loaded = [moments for _, *moments in sharded_runs.results(model, loader)]
            take_steps(model, loader, [2])
            steps, report = {int(each["step"]) for each in loader.state.values()}, loader.memory().tensors[0]
            outcomes.append((name, loaded, expected, steps, loader.param_groups[0]["lr"], report))
    return outcomes


FORMS = sharded_runs.FORMS | {"copied": StateDictOptions(cpu_offload=True)}
del FORMS["async"]


def reload(model, saver, loader, path, form):
    options = FORMS[form]
    state = get_optimizer_state_dict(model, saver, options=options)
    if form != "broadcast":
        dcp.save(state, checkpoint_id=path)
        dcp.load(state := get_optimizer_state_dict(model, loader, options=options), checkpoint_id=path)
    set_optimizer_state_dict(model, loader, state, options=options)
    return [sharded_runs.results(model, each) for each in (loader, saver)]


def with_a_gradient_held(folder):
    outcomes = {}
    for name, form in (*(("int4", form) for form in FORMS), ("lossless", "copied")):
        model, path = make_model(name, "rows"), folder / f"held {name} {form}"
        take_steps(model, saver := make_optimizer(name, model), range(2))
        loader, model[0][0].grad = make_optimizer(name, model), torch.ones_like(model[0][0])
        if form == "flattened":
            with pytest.raises(ValueError, match="zero_grad"):
                reload(model, saver, loader, path, form)
            loader.zero_grad()
        outcomes[name, form] = reload(model, saver, loader, path, form)
    return outcomes


def with_an_unused_parameter(folder):
    outcomes = {}
    savers = [(form, ours(state="int8")) for form in ("sharded", "full", "broadcast")]
    for form, make_saver in (*savers, ("sharded", torch.optim.AdamW)):
        model, path = make_model("int8", "rows"), folder / f"unused {form} {len(outcomes)}"
        saver, loader = make_saver(model.parameters()), leanadam.AdamW(model.parameters())
        model[0][0].grad = torch.ones_like(model[0][0])
        saver.step()
        saver.zero_grad()
        sharded_runs.save(model, saver, path, form)
        dist.barrier()
        sharded_runs.resume(model, loader, path, form)
        outcomes[path.name] = [int(loader.state.get(param, {}).get("step", 0)) for param in model.parameters()]
    return outcomes


def from_each_ranks_state_dict(folder):
    outcomes = []
    for make_saver in (ours(state="int8"), torch.optim.AdamW):
        model = make_model("int8", "rows", ALIGNED)
        take_steps(model, saver := make_saver(model.parameters()), range(2))
        dist.all_gather_object(files := [None, None], saver.state_dict())
        loader = leanadam.AdamW8bit(model.parameters())
        with pytest.raises(ValueError, match="another rank's shard"):
            loader.load_state_dict(files[1 - dist.get_rank()])
        loader.load_state_dict(files[dist.get_rank()])
        outcomes.append(loader.state_dict()["state"][0]["step"])

    model = make_model("int8", "rows")
    take_steps(model, saver := make_optimizer("int8", model), range(2))
    dcp.save(saver.state_dict(), checkpoint_id=folder / "numbered")
    dcp.load(state := (loader := make_optimizer("int8", model)).state_dict(), checkpoint_id=folder / "numbered")
    loader.load_state_dict(state)
    return outcomes, [sharded_runs.results(model, each) for each in (loader, saver)]


def everything(folder):
    runs = with_a_gradient_held, with_an_unused_parameter, convert_on_shards, from_each_ranks_state_dict
    return {run.__name__: run(folder) for run in runs}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(2, everything, tmp_path_factory.mktemp("templates"))


def test_every_form_restores_the_state_or_refuses_while_a_gradient_is_held(ranks):
    for rank in ranks:
        for case, (loaded, saved) in rank["with_a_gradient_held"].items():
            assert_same(loaded, saved, str(case))


def test_a_parameter_that_never_had_a_gradient_resumes_without_state(ranks):
    for rank in ranks:
        assert list(rank["with_an_unused_parameter"].values()) == [[1, 0, 0, 0]] * 4


def test_a_ranks_state_dict_loads_on_that_rank_alone_or_through_dcp(ranks):
    for steps, (loaded, saved) in (rank["from_each_ranks_state_dict"] for rank in ranks):
        assert steps == [2, 2]
        assert_same(loaded, saved)


def test_a_resume_converts_on_every_rank(ranks):
    for rank in ranks:
        for name, loaded, expected, steps, lr, report in rank["convert_on_shards"]:
            _, make_loader, error = CONVERSIONS[name]
            assert max(map(relative_error, tree_leaves(loaded), tree_leaves(expected))) <= error, name
            assert (steps, lr, report.format) == ({3}, 0.02, make_loader.keywords["state"]), name
            assert report.weights == ("exact" if name == "from the cpu" else "stochastic") or name == "from torch"
