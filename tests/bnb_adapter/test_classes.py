"""The classes of `leanadam_bnb.optim`, against the real library's."""

import argparse
import copy
import gc
import inspect
import operator
import pickle
import weakref

import bitsandbytes
import pytest
import torch

import leanadam
import leanadam_bnb
from leanadam_bnb import optim
from support.bitsandbytes_runs import bits, copies, movement_error
from support.training import assert_same, make_params, params_of, run_python, snapshot, through_a_file, train

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers are not supported on CPU")

NAMES = [name for name in vars(bitsandbytes.optim) if name.removeprefix("Paged").startswith(("Adam", "Lion"))]


def both(name, *args, shapes=((17, 301), (4100,), (33,)), **options):
    return [getattr(each, name)(make_params(shapes=shapes), *args, **options) for each in (optim, bitsandbytes.optim)]


def placement(optimizer):
    return optimizer.__getstate__()["_settings"]["placement"]


def positional(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.default) for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("name", NAMES)
def test_it_has_the_signature_the_family_and_the_maths_of_its_namesake(name):
    assert positional(getattr(optim, name)) == positional(getattr(bitsandbytes.optim, name))
    ours, theirs = both(name, lr=0.1, weight_decay=0.5, **{} if "Lion" in name else {"eps": 1e-3})
    assert movement_error(ours, theirs, 6) < ((0.2 if "Lion" in name else 0.05) if "8bit" in name else 1e-5)
    assert bits(ours) == bits(theirs)
    assert (placement(ours) == "auto") == ours.is_paged == theirs.is_paged
    assert (ours.optimizer_name, ours.args.optim_bits) == (theirs.optimizer_name, theirs.args.optim_bits)
    assert type(ours).__module__ == type(theirs).__module__.replace("bitsandbytes", "leanadam_bnb")
    for kind in [*NAMES, "optimizer.Optimizer8bit", "optimizer.Optimizer1State", "optimizer.Optimizer2State"]:
        own, other = map(operator.attrgetter(kind), (optim, bitsandbytes.optim))
        assert isinstance(ours, own) == isinstance(theirs, other)


@pytest.mark.parametrize("name", NAMES)
def test_the_positions_of_either_version_are_taken(name):
    """0.49 had `percentile_clipping=100` and `block_wise=True` after `min_8bit_size`."""
    kind = getattr(optim, name)
    defaults = dict(positional(kind)[1:]) | {"min_8bit_size": 9}
    has_flag = defaults.pop("is_paged", None) is not None
    calls = [((100,), {}), ((100, True), {}), ((), {"percentile_clipping": 100, "block_wise": True})]
    paged_calls = [((True,), {}), ((100, True, True), {}), ((100, True), {"is_paged": True})] if has_flag else []
    for rest, keywords in [*calls, *paged_calls]:
        built = kind(make_params(), *defaults.values(), *rest, **keywords)
        assert (built.args.min_8bit_size, built.is_paged) == (9, "Paged" in name or (rest, keywords) in paged_calls)
    for rest, cause in [((1,), "percentile_clipping=1"), ((100, False), "block_wise=False")]:
        with pytest.raises(ValueError, match=cause):
            kind(make_params(), *defaults.values(), *rest)
    with pytest.raises(TypeError, match="positional arguments"):
        kind(make_params(), *defaults.values(), 100, True, False, 0)


@pytest.mark.parametrize("size", [0, 33, 34, 4100, 4101, 16384])
@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_min_8bit_size_holds_for_small_tensors_and_vectors(name, size):
    ours, theirs = both(name, optim_bits=8, min_8bit_size=size, shapes=((17, 301), (4100,), (33,), ()))
    forecast = bits(ours)
    assert movement_error(ours, theirs, 2) < 0.25
    assert forecast == bits(ours) == bits(theirs)


def test_args_takes_the_place_of_the_keywords():
    args = argparse.Namespace(optim_bits=8, min_8bit_size=5000, max_unorm=0.0, skip_zeros=False, other=1)
    assert [bits(train(each, 1)) for each in both("AdamW32bit", args=args)] == [[8, 32, 32]] * 2


def test_betas_may_be_text():
    assert movement_error(*both("Adam", betas="(0.5, 0.7)"), 3) < 1e-5


def test_a_group_has_its_own_bits_and_size():
    first, second, third, fourth = make_params(shapes=[(64, 64)] * 4)
    optimizer = optim.AdamW([{"params": [first]}, {"params": [second], "optim_bits": 8}])
    optimizer.add_param_group({"params": [third], "optim_bits": 8, "min_8bit_size": 5000})
    assert bits(train(optimizer, 1)) == [32, 8, 32]
    assert bits(optim.Lion8bit([{"params": [fourth], "optim_bits": 32}])) == [32]


def test_our_own_keywords_win_and_leave_32_bits_that_were_asked_for():
    (wide,), params = make_params(shapes=[(64, 64)]), make_params(shapes=[(64, 64), (64, 65), (4100,)])
    groups = [{"params": params}, {"params": [wide], "optim_bits": 32}]
    options = {"state": "int4", "placement": "swap", "state_overrides": {params[1]: "bf16"}, "max_grad_norm": 1}
    optimizer = train(optim.PagedAdamW32bit(groups, **options), 1)
    assert [tensor.format for tensor in optimizer.memory().tensors] == ["int4", "bf16", "fp32", "fp32"]
    assert (placement(optimizer), optimizer.grad_norm > 0) == ("swap", True)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("percentile_clipping", 5),
        ("block_wise", False),
        ("max_unorm", 1.0),
        ("skip_zeros", True),
        ("optim_bits", 4),
        ("min_8bit_size", "9"),
    ],
)
def test_what_cant_be_honoured_is_refused_wherever_it_is_given(key, value):
    params = make_params()
    for arguments in (
        {"params": params, key: value},
        {"params": [{"params": params, key: value}]},
        {"params": params, "args": argparse.Namespace(**{key: value})},
    ):
        with pytest.raises(ValueError, match=key):
            optim.AdamW(**arguments)
    optimizer = optim.AdamW(params)
    optimizer.mng.override_config(params[2], key, value)
    with pytest.raises(ValueError, match=f"parameter 2.*{key}"):
        train(optimizer, 1)
    assert_same(params, make_params())


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("Adam", {"amsgrad": True}, "never run AMSGrad"),
        ("AdamW32bit", {"optim_bits": 8}, "has 32-bit state"),
        ("Lion8bit", {"optim_bits": 32}, "has 8-bit state"),
    ],
)
def test_what_bitsandbytes_would_ignore_is_refused(name, options, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(optim, name)(make_params(), **options)


def test_its_other_optimizers_are_not_passed_off_as_ours():
    with pytest.raises(AttributeError, match=r"no RMSprop8bit: import that from bitsandbytes\.optim"):
        _ = optim.RMSprop8bit
    assert leanadam_bnb.nn.Linear4bit is bitsandbytes.nn.Linear4bit


@pytest.mark.parametrize("name", ["Adam8bit", "PagedAdamW32bit", "Lion8bit"])
@pytest.mark.parametrize("is_nested", [True, False])
def test_a_checkpoint_of_the_real_class_goes_on(name, is_nested):
    theirs = train(both(name, lr=0.02, weight_decay=0.5)[1], 3)
    checkpoint = theirs.state_dict() if is_nested else torch.optim.Optimizer.state_dict(theirs)
    assert ("state1" in checkpoint["state"][0]) != is_nested
    (ours := getattr(optim, name)(copies(params_of(theirs)))).load_state_dict(through_a_file(checkpoint), is_nested)
    assert movement_error(ours, theirs, 1, first=3) < (0.15 if "Lion" in name else 0.03)
    assert bits(ours) == bits(theirs)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.full)])
def test_the_smallest_tensors_get_the_same_8_bits_from_every_backend(backend):
    shapes = [(33,), (), (0,), (3, 70)]
    built = (optim.AdamW8bit(make_params(shapes=shapes), min_8bit_size=0, backend=each) for each in (backend, "native"))
    torch.testing.assert_close(*(params_of(train(each, 3)) for each in built), rtol=0, atol=1e-6)


def reloaded(optimizer):
    fresh = type(optimizer)(copies(params_of(optimizer)), min_8bit_size=0)
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    return fresh


@pytest.mark.parametrize("clone", [reloaded, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
@pytest.mark.parametrize("kind", [optim.PagedAdamW8bit, optim.Lion8bit])
def test_resume_is_exact(kind, clone):
    original = train(kind(make_params(torch.bfloat16), min_8bit_size=0), 2)
    twin = clone(original)
    assert_same(*(snapshot(train(each, 2, 2)) for each in (twin, original)))
    assert bits(twin) == [8] * 3


def test_hooks_and_closures_run_once():
    leanadam.AdamW(make_params())  # torch wraps the `step` of each class that it sees
    optimizer, calls = optim.AdamW(make_params()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    with torch.no_grad():
        assert optimizer.step(lambda: calls.append(torch.is_grad_enabled()) or 7) == 7
    assert calls == ["hook", True]


def test_state_goes_with_its_optimizer():
    gc.disable()
    try:
        reference = weakref.ref(train(optim.AdamW8bit(make_params()), 1))
        assert reference() is None
    finally:
        gc.enable()


def test_it_trains_and_says_so_without_bitsandbytes():
    script = """if True:
        import logging, sys, torch
        import leanadam_bnb as bnb
        assert "bitsandbytes" not in sys.modules
        sys.modules["bitsandbytes"] = None
        logging.basicConfig(stream=sys.stdout)
        model = torch.nn.Sequential(bnb.nn.StableEmbedding(100, 64), torch.nn.Linear(64, 64))
        optimizer = bnb.optim.PagedAdamW8bit(model.parameters())
        model(torch.arange(9)).sum().backward()
        optimizer.step()
        print(*(tensor.format for tensor in optimizer.memory().tensors), type(optimizer), hasattr(bnb.nn, "Linear4bit"))
    """
    output = run_python("-c", script)
    assert output.count("leanadam runs PagedAdamW8bit") == 1
    assert "fp32 fp32 fp32 int8 fp32 <class 'leanadam_bnb.optim.adamw.PagedAdamW8bit'> False" in output
