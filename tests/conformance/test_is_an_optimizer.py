"""Law 2: it is a `torch.optim.Optimizer`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import leanadam
from support.cases import builder
from support.training import assert_same, give_gradients, make_params, params_of, snapshot, train

every_variant = pytest.mark.parametrize("build", list(map(builder, leanadam.VARIANTS)), ids=leanadam.VARIANTS)
# tests/rules/test_muon.py does the same with Muon's options.
_WITH_BETAS = [name for name, variant in leanadam.VARIANTS.items() if "betas" in variant.config.options()]
every_variant_with_betas = pytest.mark.parametrize("build", list(map(builder, _WITH_BETAS)), ids=_WITH_BETAS)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))], ids=["copy", "pickle"]
)
def test_a_duplicate_goes_on_alike_and_apart(case, duplicate):
    original = train(case.build(make_params(case.dtype)), 2)
    twin, before = duplicate(original), snapshot(original)
    train(twin, 2, first=2)
    assert_same(snapshot(original), before)
    assert_same(snapshot(train(original, 2, first=2)), snapshot(twin))


@every_variant_with_betas
@pytest.mark.parametrize("lr", [0.5, torch.tensor(0.5)], ids=["float", "tensor"])
def test_a_scheduler_sets_the_rate_and_the_betas(build, lr):
    scheduled, by_hand = build(make_params(), lr=copy.copy(lr) * 1), build(make_params())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(scheduled, max_lr=0.5, total_steps=6)
    for step in range(4):
        group = scheduled.param_groups[0]
        assert type(group["lr"]) is type(lr)
        by_hand.param_groups[0].update(lr=float(group["lr"]), betas=group["betas"])
        train(scheduled, 1, step), train(by_hand, 1, step)
        scheduler.step()
    assert_same(params_of(scheduled), params_of(by_hand))


@every_variant
def test_the_closure_runs_first_with_gradients_on(build):
    param = torch.nn.Parameter(torch.ones(64, 64))

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert build([param]).step(closure) == 4096
    assert (param < 1).all()


@every_variant
def test_hooks_run_once_each_and_in_order(build):
    optimizer, calls = build(make_params()), []
    for name in ("step_pre", "step_post", "state_dict_pre", "load_state_dict_post"):
        getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    optimizer.load_state_dict(train(optimizer, 1).state_dict())
    assert calls == ["step_pre", "step_post", "state_dict_pre", "load_state_dict_post"]


@every_variant
def test_steps_count_for_each_parameter_and_frozen_ones_get_no_state(build):
    early, late, frozen = make_params()
    optimizer = build([early, frozen.requires_grad_(False)])
    for step in range(5):
        if step == 3:
            optimizer.add_param_group({"params": [late], "lr": 0.1})
        give_gradients([early, late], step)
        early.grad = None if step == 1 else early.grad
        optimizer.step()
    assert [int(optimizer.state[param]["step"]) for param in (early, late)] == [4, 2]
    assert frozen not in optimizer.state


@every_variant
def test_a_grad_scaler_unscales_and_skips(build):
    scaled, plain = build(make_params()), build(make_params())
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for factor in (1.0, torch.inf, 2.0):
        scaler.scale(sum(param.sin().sum() for param in params_of(scaled)) * factor).backward()
        scaler.step(scaled)
        scaler.update()
        if factor != torch.inf:
            (sum(param.sin().sum() for param in params_of(plain)) * factor).backward()
            plain.step()
        scaled.zero_grad(), plain.zero_grad()
    assert_same(snapshot(scaled), snapshot(plain))


@every_variant_with_betas
@pytest.mark.parametrize(
    "change",
    [
        {"lr": 0.02},
        {"betas": (0.8, 0.5)},
        {"betas": (0.9, 0.6)},
        {"eps": 1e-2},
        {"weight_decay": 0.3},
        {"amsgrad": True},
        {"maximize": True},
        {"bias_correction": False},
        {"max_grad_norm": 0.1},
        {"seed": 1},
    ],
    ids=str,
)
def test_no_option_is_ignored(build, change):
    base = {"lr": 0.01, "betas": (0.9, 0.5), "weights": "stochastic"}
    if isinstance(build(make_params()), leanadam.Lion) and change.keys() & {"eps", "amsgrad", "bias_correction"}:
        with pytest.raises(TypeError, match=next(iter(change))):
            build(make_params(), **change)
        return
    if isinstance(build(make_params()), leanadam.AdamWFactored) and "amsgrad" in change:
        with pytest.raises(ValueError, match="amsgrad"):
            build(make_params(), **change)
        return
    runs = [train(build(make_params(torch.bfloat16), **options), 4) for options in (base, base | change)]
    assert not torch.equal(*(params_of(run)[0] for run in runs))


def test_autograd_notices_that_the_weights_changed(case):
    optimizer = case.build(make_params(case.dtype))
    loss = params_of(optimizer)[0].square().sum()
    train(optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_group_can_change_its_storage_between_steps():
    params = make_params(torch.bfloat16)
    optimizer = train(leanadam.AdamW(params), 3)
    before = optimizer.moments(params[0])
    optimizer.param_groups[0].update(state="lossless", weights="kahan", amsgrad=True)
    assert_same(optimizer.moments(params[0]), before)
    report = train(optimizer, 1, 3).memory().tensors[0]
    assert (report.format, report.weights) == ("lossless", "kahan")


def test_a_model_can_be_cast_between_steps():
    model = torch.nn.Linear(64, 64)
    optimizer = train(leanadam.AdamW8bit(model.parameters()), 2)
    model.bfloat16()
    assert train(optimizer, 1, 2).memory().tensors[0].weights == "stochastic"
    assert optimizer.state[model.weight]["step"] == 3


@pytest.mark.parametrize("state", ["int8", "lossless"])
def test_state_that_others_move_or_write_is_adopted(state):
    moved, rewritten, untouched = (train(leanadam.AdamW(make_params(), state=state), 2) for _ in range(3))
    for entry in moved.state.values():
        old = [weakref.ref(value) for value in entry.values() if isinstance(value, torch.Tensor)]
        for key in entry:
            entry[key] = copy.deepcopy(entry[key])
        gc.collect()
        assert not any(reference() is not None for reference in old), "offloading state by hand must free it"
    for param, entry in zip(params_of(rewritten), snapshot(untouched)["state"].values(), strict=True):
        rewritten.state[param] = entry
    expected = snapshot(train(untouched, 2, 2))
    assert_same(snapshot(train(moved, 2, 2)), expected)
    assert_same(snapshot(train(rewritten, 2, 2)), expected)


def test_clearing_the_state_starts_afresh():
    optimizer = train(leanadam.AdamW8bit(make_params(), lr=0), 3)
    optimizer.state.clear()
    assert_same(snapshot(train(optimizer, 1)), snapshot(train(leanadam.AdamW8bit(make_params(), lr=0), 1)))


def test_parameters_can_be_swapped_after_construction():
    optimizer = leanadam.AdamW8bit(make_params(shapes=[(1,)] * 3))
    optimizer.param_groups[0]["params"] = make_params()
    assert_same(snapshot(train(optimizer, 2)), snapshot(train(leanadam.AdamW8bit(make_params()), 2)))


def test_a_pending_clip_ends_with_the_step_or_with_zero_grad():
    clipped, plain = leanadam.AdamW(make_params(), eps=1), leanadam.AdamW(make_params(), eps=1)
    give_gradients(params_of(clipped), 0)
    clipped.clip_grad_norm_(1e-3)
    clipped.zero_grad()
    assert_same(snapshot(train(clipped, 1)), snapshot(train(plain, 1)))


@pytest.mark.parametrize("in_place", [True, False])
def test_the_norm_is_taken_again_if_the_gradients_changed_after_clip_grad_norm(in_place):
    clipped, expected = leanadam.AdamW(make_params(), eps=1), leanadam.AdamW(make_params(), eps=1, max_grad_norm=0.1)
    params = params_of(clipped)
    give_gradients(params, 0)
    kept = params[0].grad.clone()
    params[0].grad.fill_(torch.inf)
    clipped.clip_grad_norm_(0.1)  # a scaler skips this step, and the model's zero_grad is called, not ours
    params[0].grad = params[0].grad.copy_(kept) if in_place else kept
    clipped.step()
    assert_same(params, params_of(train(expected, 1)))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_torch_compile_breaks_its_graph_at_the_step_and_never_traces_the_update(backend):
    compiled, plain = (leanadam.AdamW8bit(make_params(), backend=backend) for _ in range(2))
    graphs = []

    def recording(graph, _):
        calls = [node.target for node in graph.graph.nodes if node.op.startswith("call")]
        graphs.append([call for call in calls if call is not torch._C._set_grad_enabled])
        return graph

    def around_a_step(values):
        values = values.sin()
        compiled.step()
        return values.cos()

    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(around_a_step, backend=recording, fullgraph=True)(torch.ones(3))
    torch.compiler.reset()
    run, counts = torch.compile(around_a_step, backend=recording), []
    for step in range(4):
        compiled.param_groups[0]["lr"] = plain.param_groups[0]["lr"] = 0.1 / (step + 1)
        give_gradients(params_of(compiled), step)
        run(torch.ones(3))
        train(plain, 1, first=step)
        counts.append(len(graphs))
    give_gradients(params_of(compiled), 4)
    torch.compile(compiled.step, backend=recording)()
    train(plain, 1, first=4)
    assert [calls for calls in graphs if calls] == [["sin"], ["cos"]]
    assert counts[-1] == counts[1], "a new rate or step count compiled again"
    assert_same(snapshot(compiled), snapshot(plain))
