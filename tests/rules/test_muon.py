"""What is Muon's own. The conformance suite holds it to the laws."""

import copy
import itertools
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import leanadam
from leanadam import cli
from leanadam.rules.muon import NewtonSchulz
from support.cases import COMPILED_BACKENDS, build
from support.interrupts import assert_each_is_of_one_step, failing_launch
from support.networks import make_network
from support.training import (
    assert_same,
    give_gradients,
    make_params,
    params_of,
    randn,
    relative_error,
    snapshot,
    through_a_file,
    train,
)

MATRICES = ((40, 130), (130, 40), (40, 130), (9, 9))
needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9")


def matrices(dtype=torch.float32, shapes=MATRICES):
    return make_params(dtype, shapes)


def movements(optimizer):
    params = params_of(optimizer)
    starts = matrices(shapes=[each.shape for each in params])
    return [param.detach() - start.detach() for param, start in zip(params, starts, strict=True)]


def mixed(factory=leanadam.Muon8bit, **options):
    hidden, embedding, bias = make_params(shapes=[(40, 130), (64, 80), (33,)])
    return factory([{"params": [hidden]}, {"params": [embedding, bias], "rule": "adam"}], **options)


@needs_torchs
@pytest.mark.parametrize("backend", COMPILED_BACKENDS[:2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.1, "weight_decay": 0.5, "adjust_lr_fn": "match_rms_adamw"},
        {"lr": torch.tensor(0.02), "momentum": 0.5, "nesterov": False, "adjust_lr_fn": "original"},
        {"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0), "weight_decay": 0},
        {"ns_steps": 0, "eps": 10.0, "weight_decay": 0},
    ],
    ids=str,
)
def test_fp32_state_matches_torch_within_the_noise_of_bf16(backend, options):
    ours = train(build(leanadam.Muon, matrices(), backend, **options), 8)
    theirs = torch.optim.Muon(matrices(), **options)
    train(theirs, 8)
    assert max(map(relative_error, movements(ours), movements(theirs))) < 0.02
    for mine, other in zip(params_of(ours), params_of(theirs), strict=True):
        assert relative_error(ours.moments(mine)[0], theirs.state[other]["momentum_buffer"]) < 1e-6


@needs_torchs
def test_checkpoints_go_to_and_from_torch(tmp_path, capsys):
    theirs = train(torch.optim.Muon(matrices(), lr=0.02, momentum=0.8, adjust_lr_fn="match_rms_adamw"), 3)
    ours, back = (factory(copy.deepcopy(params_of(theirs))) for factory in (leanadam.Muon, torch.optim.Muon))
    torch.save(theirs.state_dict(), tmp_path / "theirs.pt")
    ours.load_state_dict(torch.load(tmp_path / "theirs.pt"))
    back.load_state_dict(through_a_file(ours.torch_state_dict()))
    for optimizer in (theirs, ours, back):
        train(optimizer, 2, first=3)
    assert_same(params_of(back), params_of(theirs))
    assert max(map(relative_error, movements(ours), movements(theirs))) < 0.02

    cli.main(["convert", str(tmp_path / "theirs.pt"), "-o", str(tmp_path / "small.pt"), "--to", "int8"])
    cli.main(["inspect", str(tmp_path / "small.pt")])
    assert "int8" in capsys.readouterr().out
    small = leanadam.Muon8bit(matrices())
    small.load_state_dict(torch.load(tmp_path / "small.pt"))
    saved = torch.load(tmp_path / "theirs.pt")["state"][0]["momentum_buffer"]
    assert relative_error(small.moments(params_of(small)[0])[0], saved) < 0.03


@pytest.mark.parametrize(
    "other", [lambda params: torch.optim.SGD(params, momentum=0.9), leanadam.Lion, torch.optim.AdamW]
)
def test_another_rules_checkpoint_is_refused_both_ways(other):
    ours, theirs = train(leanadam.Muon(matrices()), 1), train(other(matrices()), 1)
    before = snapshot(ours)
    with pytest.raises(ValueError, match="rule"):
        ours.load_state_dict(theirs.state_dict())
    assert_same(snapshot(ours), before)
    with pytest.raises(ValueError, match="'muon' rule"):
        leanadam.AdamW(matrices()).load_state_dict(ours.state_dict())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({}, {}), ({"adam_betas": (0.5, 0.6), "adam_eps": 0.1, "eps": 5.0}, {"betas": (0.5, 0.6), "eps": 0.1})],
)
def test_a_group_with_adams_rule_gets_adamw(ours, theirs):
    optimizer = train(mixed(leanadam.Muon, lr=0.05, **ours), 4)
    reference = torch.optim.AdamW(params_of(mixed()), lr=0.05, weight_decay=0.1, **theirs)
    torch.testing.assert_close(params_of(optimizer)[1:], params_of(train(reference, 4))[1:])
    assert optimizer.param_groups[1].keys() == leanadam.AdamW(matrices()).param_groups[0].keys()


@pytest.mark.parametrize("mark", [{"use_muon": False}, {"betas": (0.9, 0.95)}], ids=str)
def test_another_librarys_adamw_group_never_gets_muon(mark):
    hidden, embedding = matrices()[:2]
    optimizer = leanadam.Muon([{"params": [hidden], "use_muon": True}])
    with pytest.raises(ValueError, match="Give it rule='adam'"):
        optimizer.add_param_group({"params": [embedding], **mark})
    optimizer.add_param_group({"params": [embedding], "rule": "adam", **mark})
    assert [group["rule"] for group in optimizer.param_groups] == ["muon", "adam"]


def test_a_factored_group_takes_adamws_defaults():
    ours = leanadam.Muon8bit([{"params": matrices(), "rule": "adam_factored"}], adam_betas=(0.5, 0.6), adam_eps=0.1)
    alone = leanadam.AdamWFactored(matrices(), betas=(0.5, 0.6), eps=0.1, weight_decay=0.1, state="int8")
    assert_same(snapshot(train(ours, 2)), snapshot(train(alone, 2)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_duplicate_gives_later_groups_the_defaults_of_their_rules(duplicate):
    twin = duplicate(train(mixed(adam_eps=0.1, eps=0.2, momentum=0.3), 1))
    vector, matrix = make_params(shapes=[(5,), (5, 5)])
    twin.add_param_group({"params": [vector], "rule": "adam", "betas": (0.1, 0.2)})
    twin.add_param_group({"params": [matrix]})
    adam, muon = train(twin, 1).param_groups[2:]
    assert (adam["eps"], adam["betas"], adam["decoupled_weight_decay"]) == (0.1, (0.1, 0.2), True)
    assert (muon["eps"], muon["momentum"], muon["rule"]) == (0.2, 0.3, "muon")


def test_a_scheduler_sets_every_groups_rate_and_muons_momentum():
    scheduled, by_hand = mixed(), mixed()
    scheduler = torch.optim.lr_scheduler.OneCycleLR(scheduled, max_lr=[0.5, 0.1], total_steps=6)
    for step in range(4):
        muon, adam = scheduled.param_groups
        by_hand.param_groups[0].update(lr=muon["lr"], momentum=muon["momentum"])
        by_hand.param_groups[1].update(lr=adam["lr"])
        train(scheduled, 1, step), train(by_hand, 1, step)
        scheduler.step()
    assert muon["momentum"] != 0.95
    assert_same(params_of(scheduled), params_of(by_hand))


@pytest.mark.parametrize(
    "change",
    [
        {"momentum": 0.5},
        {"nesterov": False},
        {"ns_steps": 3},
        {"ns_coefficients": (3, -4, 2)},
        {"eps": 100.0},
        {"adjust_lr_fn": "match_rms_adamw"},
        {"transposed": True},
        {"maximize": True},
    ],
    ids=str,
)
def test_an_option_that_changes_between_steps_takes_effect(change):
    changed, unchanged = train(mixed(), 2), train(mixed(), 3)
    changed.param_groups[0].update(change)
    assert not torch.equal(params_of(train(changed, 1, first=2))[0], params_of(unchanged)[0])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_both_rules_resume_through_distributed_checkpoint(tmp_path):
    models = make_network(), make_network()
    saved, resumed = (leanadam.Muon8bit(leanadam.muon_groups(each)) for each in models)
    saved.param_groups[0]["ns_coefficients"], saved.param_groups[1]["betas"] = (3.0, -4.0, 2.0), (0.5, 0.6)
    dcp.save(get_optimizer_state_dict(models[0], train(saved, 2)), checkpoint_id=tmp_path)
    dcp.load(state := get_optimizer_state_dict(models[1], resumed), checkpoint_id=tmp_path)
    set_optimizer_state_dict(models[1], resumed, state)
    models[1].load_state_dict(models[0].state_dict())
    assert_same(*([params_of(train(each, 2, 2)), each.state_dict()["state"]] for each in (resumed, saved)))


@pytest.mark.parametrize(
    ("shape", "options", "as_matrices"),
    [
        ((3, 40, 50), {"stacked": True}, list),
        ((2, 2, 50, 40), {"stacked": True}, lambda each: list(each.flatten(0, 1))),
        ((50, 8, 3), {"stacked": False}, lambda each: [each.flatten(1)]),
        ((50, 4, 3, 3), {}, lambda each: [each.flatten(1)]),
        ((40, 130), {"transposed": True}, lambda each: [each.t()]),
    ],
)
def test_stacks_convolutions_and_transposes_step_as_their_matrices(shape, options, as_matrices):
    param, grad = torch.zeros(shape, requires_grad=True), randn(shape, 0)
    parts = [each.clone().requires_grad_() for each in as_matrices(param.detach())]
    for each, own in zip((param, *parts), (grad, *as_matrices(grad)), strict=True):
        each.grad = own
    leanadam.Muon([param], **options).step(), leanadam.Muon(parts).step()
    assert max(map(relative_error, as_matrices(param.detach()), parts)) < 0.02


def test_small_matrices_are_batched_within_the_declared_scratch(monkeypatch):
    shapes, calls, stock = [(40, 130)] * 7 + [(130, 40)], [], NewtonSchulz.apply
    monkeypatch.setattr("leanadam.step.transform.BATCHED_ELEMENTS", 3 * 40 * 130)
    monkeypatch.setattr(NewtonSchulz, "apply", lambda self, units: (calls.append(len(units)), stock(self, units)))
    optimizer = leanadam.Muon(matrices(shapes=shapes))
    declared = train(optimizer, 1).memory().scratch_bytes
    assert calls == [3, 3, 1, 1]
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    sizes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    assert 0.9 * declared < max(itertools.accumulate(sizes)) < declared + 2**20  # the matmul library's own is apart
    assert declared < 8 * 3 * 40 * 130


@pytest.mark.parametrize("shape", [(576, 576), (64, 257), (4096, 8), (20, 11008), (8, 300, 200)])
def test_8_bit_state_takes_at_most_1_04_bytes_an_element(shape):
    param = torch.zeros(shape, requires_grad=True)
    assert leanadam.Muon8bit([param], stacked=True).memory().state_bytes <= 1.04 * param.numel()


@pytest.mark.parametrize("state", ["fp32", "int8"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -1e30])
def test_a_wild_gradient_element_counts_as_zero_and_shows_in_its_own_weight_if_not_finite(state, poison):
    runs = [train(leanadam.Muon(matrices(), state=state), 1) for _ in range(2)]
    for optimizer, value in zip(runs, (poison, 0), strict=True):
        give_gradients(params_of(optimizer), 1)
        params_of(optimizer)[0].grad[3, 5] = value
        optimizer.step()
    assert_same(*(snapshot(each)["state"] for each in runs))
    (poisoned, *others), (clean, *expected) = map(movements, runs)
    assert_same(others, expected)  # one of them is in its batch
    assert poisoned.isnan().nonzero().tolist() == ([] if poison == -1e30 else [[3, 5]])
    assert relative_error(torch.where(poisoned.isnan(), clean, poisoned), clean) < 0.03


@pytest.mark.parametrize("backend", COMPILED_BACKENDS[:2])
def test_a_failure_at_any_stage_leaves_each_parameter_whole(backend, monkeypatch):
    def before_a_step():
        params = matrices(torch.bfloat16)
        params[0].data = params[0].data.t().contiguous().t()
        optimizer = train(build(leanadam.Muon8bit, params, backend, weights="kahan"), 1)
        give_gradients(params, 1)
        return optimizer

    monkeypatch.setattr("leanadam.placement.updater.TILE", 700)
    reference = before_a_step()
    before, _, after, counts = snapshot(reference), reference.step(), snapshot(reference), set()
    in_the_iteration = mock.patch.object(torch, "baddbmm", side_effect=torch.OutOfMemoryError)
    for failure in (in_the_iteration, *map(failing_launch, range(10))):
        optimizer = before_a_step()
        with failure, pytest.raises(torch.OutOfMemoryError):
            optimizer.step()
        counts.add(assert_each_is_of_one_step(optimizer, before, after))
    assert counts == {0, 1, 2, 3}


def test_autocast_and_fp64_weights_change_nothing_but_rounding():
    with torch.autocast("cpu", torch.float16):
        under_autocast = train(leanadam.Muon(matrices()), 2)
    plain, wide = (train(leanadam.Muon(matrices(dtype)), 2) for dtype in (torch.float32, torch.float64))
    assert_same(snapshot(under_autocast), snapshot(plain))
    assert max(map(relative_error, movements(wide), movements(plain))) < 0.02


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8,), {}, r"shape \(8,\).*muon_groups"),
        ((4, 8, 8), {}, "stacked=True or stacked=False"),
        ((8, 8), {"state": "int4"}, "can't hold the 'muon' rule's state. Choose from: fp32, bf16, int8"),
        ((8, 8), {"state": "int8", "momentum": 0.9999}, "momentum of at most 0.999"),
        ((8, 8), {"momentum": 1}, "momentum"),
        ((8, 8), {"ns_steps": 100}, "ns_steps"),
        ((8, 8), {"ns_coefficients": (1, 2)}, "three numbers"),
        ((8, 8), {"adjust_lr_fn": "match_rms"}, "Did you mean 'match_rms_adamw'"),
        ((8, 8), {"adam_betas": (0.9, 1)}, "beta"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(ValueError, match=message):
        leanadam.Muon(make_params(shapes=[shape]), **options)


def test_a_vector_that_thaws_in_a_group_of_muons_is_refused_before_any_change():
    params = make_params(shapes=[(8, 8), (8,)])
    optimizer = leanadam.Muon([params[0], params[1].requires_grad_(False)])
    with pytest.raises(ValueError, match=r"parameter 1.*rule='adam'"):
        train(optimizer, 1)
    assert_same(params, make_params(shapes=[(8, 8), (8,)]))
    assert not optimizer.state
