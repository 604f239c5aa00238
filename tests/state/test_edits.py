"""Law 2 for `optimizer.state`: code written for torch's gives torch's result, or an error that says why not."""

import copy
import itertools
import pickle

import pytest
import torch

import leanadam
from support.entries import MOMENTS, SHAPE, built
from support.training import assert_same, make_params, params_of, randn, relative_error, snapshot, through_a_file, train

KEEP = randn(SHAPE, 9) > 0
# From torch's weights, relative to how far those moved.
TOLERANCE = {"fp32": 1e-5, "lossless": 1e-5, "bf16": 0.01, "int8": 0.03, "int4": 0.4}


def pruned_in_place(entry, param):
    for name in MOMENTS:
        entry[name].mul_(KEEP)


def pruned_through_views(entry, param):
    for name in MOMENTS:
        entry[name].data[:5] = 0
        entry[name].view(-1)[3000::2].zero_()
        entry[name][KEEP] = 0


def scaled_by_an_operator(entry, param):
    entry["exp_avg"] *= -2
    torch._foreach_mul_([entry["exp_avg_sq"]], 9.0)


def replaced_in_another_dtype(entry, param):
    entry["exp_avg_sq"], entry["exp_avg"] = param.detach().square(), -param.detach()


def copied_into(entry, param):
    entry["exp_avg_sq"].zero_()
    entry["exp_avg"].copy_(-param.detach())
    torch.square(param.detach(), out=entry["exp_avg_sq"])


def momentum_alone_zeroed(entry, param):
    if "exp_avg" in entry:
        entry.get("exp_avg").zero_()


def step_rewound(entry, param):
    entry["step"] -= 2


def step_replaced(entry, param):
    entry.update(step=torch.tensor(100.0))


EDITS = [
    *(pruned_in_place, pruned_through_views, scaled_by_an_operator, replaced_in_another_dtype, copied_into),
    *(momentum_alone_zeroed, step_rewound, step_replaced),
]


@pytest.mark.parametrize("state", TOLERANCE)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_gives_torchs_result_and_can_be_saved_before_the_next_step(edit, state):
    ours, param, entry = built(state)
    theirs = train(torch.optim.AdamW(make_params(shapes=[SHAPE])), 3)
    (other,) = params_of(theirs)
    param.data.copy_(start := other.detach().clone())
    edit(entry, param), edit(theirs.state[other], other)
    resumed = leanadam.AdamW([torch.nn.Parameter(start.clone())], state=state)
    resumed.load_state_dict(snapshot(ours))
    train(ours, 2, first=3), train(theirs, 2, first=3)
    assert relative_error(param - start, other - start) < TOLERANCE[state]
    assert ours.state[param] is entry
    assert_same(snapshot(train(resumed, 2, first=3)), snapshot(ours))


def held_and_zeroed_twice(entry, other, step):
    held = [entry[name] for name in ("step", *MOMENTS)]
    for _ in range(2):
        torch._foreach_zero_(held[1:]), held[0].zero_()
        step(), step()


def held_after_an_edit(entry, other, step):
    entry["exp_avg"].mul_(0.5)
    held = entry["exp_avg"]
    step()
    held.neg_()


def step_set_through_data(entry, other, step):
    entry["step"].data = torch.full_like(entry["step"], 500)


def put_aside_and_restored(entry, other, step):
    aside = entry["exp_avg"]
    entry["exp_avg"] = torch.zeros_like(aside)
    step()
    entry["exp_avg"] = aside


def restored_after_clearing(entry, other, step):
    aside = {name: entry[name] for name in ("step", *MOMENTS)}
    entry.clear()
    step()
    entry.update(aside)


def swapped(entry, other, step):
    entry["exp_avg"], other["exp_avg"] = other["exp_avg"], entry["exp_avg"]
    entry["exp_avg_sq"], other["exp_avg_sq"] = other["exp_avg_sq"].clone(), entry["exp_avg_sq"].clone()


def replaced_by_its_own_view(entry, other, step):
    entry.update({name: entry[name].t() for name in MOMENTS})


def found_among_the_keys(entry, other, step):
    if "exp_avg" in entry.keys():  # noqa: SIM118
        entry["exp_avg"].zero_()


def edited_in_and_out_of_inference_mode(entry, other, step):
    for is_inference in (True, False, True):
        with torch.inference_mode(is_inference):
            entry["exp_avg"][:40].mul_(-2)


@pytest.mark.parametrize("placement", ["device", "disk"])
@pytest.mark.parametrize("state", ["fp32", "int8"])
@pytest.mark.parametrize(
    "edit",
    [
        *(held_and_zeroed_twice, held_after_an_edit, step_set_through_data, put_aside_and_restored),
        *(restored_after_clearing, swapped, replaced_by_its_own_view, found_among_the_keys),
        edited_in_and_out_of_inference_mode,
    ],
)
def test_tensors_that_are_held_follow_the_state_until_they_are_replaced(edit, state, placement, tmp_path):
    def last_update(kind, **options):
        optimizer, counts = kind(make_params(shapes=[(64, 64)] * 2), **options), itertools.count(3)
        params = params_of(train(optimizer, 3))
        edit(*(optimizer.state[param] for param in params), lambda: train(optimizer, 1, first=next(counts)))
        before = torch.cat(params).detach()
        return torch.cat(params_of(train(optimizer, 1, first=next(counts)))).detach() - before

    options = {"placement": "disk", "offload_dir": tmp_path, "cpu_threads": 1} if placement == "disk" else {}
    ours, theirs = last_update(leanadam.AdamW, state=state, **options), last_update(torch.optim.AdamW)
    assert relative_error(ours, theirs) < max(TOLERANCE[state], 1e-3)


def test_an_element_of_a_coded_moment_is_formatted_as_a_number():
    optimizer, param, entry = built()
    assert f"{entry['exp_avg'][1, 2]:.4f}" == f"{optimizer.moments(param)[0][1, 2]:.4f}"


def test_live_entries_load_from_a_file_as_plain_data():
    optimizer, *_ = built()
    before = snapshot(optimizer)
    optimizer.load_state_dict(through_a_file(torch.optim.Optimizer.state_dict(optimizer)))
    assert_same(snapshot(optimizer), before)


def test_stored_tensors_can_be_shared_between_processes_and_a_coded_moment_says_that_it_cannot():
    (shared, _, entry), (untouched, *_) = built(), built()
    for value in entry.values():
        value.share_memory_()
    with pytest.raises(RuntimeError, match="no memory to share"):
        entry["exp_avg"].share_memory_()
    assert_same(snapshot(train(shared, 1, first=3)), snapshot(train(untouched, 1, first=3)))


@pytest.mark.parametrize("state", ["int4", "int8"])
@pytest.mark.parametrize("change", ["seed", "step", "copy"])
def test_what_decoding_needs_travels_with_the_state(state, change):
    optimizer, param, entry = built(state)
    before = optimizer.moments(param)
    if change == "seed":
        optimizer.param_groups[0]["seed"] = 5
    elif change == "step":
        entry["step"] = 77
    else:
        entry = {key: value.clone() for key, value in entry.items()}
        optimizer = leanadam.AdamW([make_params()[2], param], state=state, seed=9)
        optimizer.state[param] = entry
    assert_same(optimizer.moments(param), before)
    optimizer.load_state_dict(snapshot(optimizer))
    assert_same(optimizer.moments(param), before)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("duplicate", [lambda each: each, copy.deepcopy], ids=["itself", "a copy"])
def test_dense_entries_have_torchs_keys_and_no_others(amsgrad, duplicate):
    optimizer = duplicate(built("fp32", torch.bfloat16, weights="kahan", amsgrad=amsgrad)[0])
    theirs = train(torch.optim.AdamW(make_params(shapes=[SHAPE]), amsgrad=amsgrad), 1)
    assert [list(entry) for entry in optimizer.state.values()] == [list(entry) for entry in theirs.state.values()]


@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_rows_can_be_dropped_and_added(state):
    def run(optimizer):
        (param,) = params_of(train(optimizer, 3))
        entry, rows = optimizer.state.pop(param), KEEP[:, 0]
        for name in MOMENTS:
            entry[name] = torch.cat([entry[name][rows], torch.zeros(20, 256)])
        grown = torch.nn.Parameter(torch.zeros(entry["exp_avg"].shape))
        optimizer.param_groups[0]["params"], optimizer.state[grown] = [grown], entry
        return params_of(train(optimizer, 2, first=3))[0]

    ours, theirs = (
        leanadam.AdamW(make_params(shapes=[SHAPE]), state=state),
        torch.optim.AdamW(make_params(shapes=[SHAPE])),
    )
    assert relative_error(run(ours), run(theirs)) < TOLERANCE[state]


@pytest.mark.parametrize("state", ["fp32", "int8", "lossless"])
@pytest.mark.parametrize(
    "copied",
    [
        copy.deepcopy,
        lambda entry: pickle.loads(pickle.dumps(entry)),
        lambda entry: {k: copy.deepcopy(v) for k, v in entry.items()},
    ],
    ids=["deepcopy", "pickle", "value by value"],
)
def test_a_copy_of_an_entry_rolls_it_back(state, copied):
    optimizer, param, entry = built(state, torch.bfloat16)
    saved, weights = copied(entry), param.detach().clone()
    expected = snapshot(train(optimizer, 2, first=3))
    optimizer.state[param] = saved
    param.data.copy_(weights)
    assert_same(snapshot(train(optimizer, 2, first=3)), expected)


def test_state_that_is_offloaded_through_data_comes_back():
    (moved, _, entry), (untouched, *_) = built(), built()
    for value in entry.values():
        value.data = value.data.clone()
    assert_same(snapshot(train(moved, 1, first=3)), snapshot(train(untouched, 1, first=3)))


@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_other_peoples_keys_are_left_alone_and_saved(state):
    used, idle = make_params(shapes=[SHAPE, (3,)])
    optimizer, slow = leanadam.AdamW([used, idle], state=state), used.detach().clone()
    optimizer.state[used]["slow"] = slow
    optimizer.state[idle]["visits"] = 4
    optimizer.state["lookahead"] = {"k": 5}
    used.grad = torch.ones_like(used)
    optimizer.step()
    optimizer.state[used]["exp_avg"] = torch.ones(SHAPE)
    optimizer.step()
    assert optimizer.state[used]["slow"] is slow
    with pytest.raises(ValueError, match="rename"):
        optimizer.state[used]["weights"] = slow
    resumed = leanadam.AdamW([used, idle], state="int4")
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same(resumed.state[used]["slow"], slow)
    assert (resumed.state[idle], resumed.state["lookahead"]) == ({"visits": 4}, {"k": 5})


def test_set_moments_encodes_copies_at_once():
    optimizer, param, _ = built(steps=0)
    moments = randn(SHAPE, 1), randn(SHAPE, 2).square() + 0.1
    optimizer.set_moments(param, *moments, step=7)
    expected = [moment.clone() for moment in moments]
    moments[0].zero_()
    assert (optimizer.memory().tensors[0].format, optimizer.state[param]["step"]) == ("int8", 7)
    assert max(map(relative_error, optimizer.moments(param), expected)) < 0.02
    before = snapshot(optimizer)
    for wrong, message in (([moments[0]], "exp_avg, exp_avg_sq"), ([moments[0], torch.ones(3)], "has shape")):
        with pytest.raises(ValueError, match=message):
            optimizer.set_moments(param, *wrong)
    assert_same(snapshot(optimizer), before)


def for_all_but_step(change):
    return lambda entry: [entry.update({key: change(entry[key])}) for key in list(entry) if key != "step"]


@pytest.mark.parametrize(
    "edit",
    [
        for_all_but_step(lambda value: value.mul_(0.5)),
        for_all_but_step(lambda value: value[KEEP[:, 0]]),
        for_all_but_step(lambda value: value[:5]),
        for_all_but_step(lambda value: value + 1),
        lambda entry: entry.update(exp_avg_int8=torch.ones(SHAPE)),
        lambda entry: entry.pop("scales"),
        lambda entry: entry.pop("marks"),
        lambda entry: entry.pop("step"),
        lambda entry: entry.update(exp_avg=torch.ones(3)),
        lambda entry: entry["exp_avg_sq"].zero_(),
    ],
)
def test_any_other_edit_of_coded_state_names_the_format_and_the_way_out(edit):
    optimizer, param, entry = built()
    before = param.detach().clone()
    with pytest.raises((RuntimeError, ValueError), match=r"state='int8'.*set_moments\(\)") as raised:  # noqa: PT012
        edit(entry)
        train(optimizer, 1)
    assert "checkpoint" not in str(raised.value).replace("elastic_checkpoint", "")  # no file is to blame
    assert_same(param.detach(), before)


def test_state_that_no_step_could_use_is_still_saved():
    optimizer, _, entry = built()
    entry["exp_avg"] = torch.ones(3)
    with pytest.warns(RuntimeWarning, match="saved as it is"):
        assert_same(through_a_file(optimizer.state_dict())["state"][0]["exp_avg"], torch.ones(3))
