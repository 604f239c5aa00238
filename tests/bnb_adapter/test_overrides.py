"""`GlobalOptimManager` and the embeddings: ours and the real library's, each with our optimizer."""

import copy

import bitsandbytes
import pytest
import torch

import leanadam_bnb
from leanadam_bnb import optim
from support.bitsandbytes_runs import bits, copies, movement_error
from support.networks import batches, make_network
from support.training import assert_same, make_params, params_of, snapshot, through_a_file, train

SHAPES = [(64, 64), (64, 65), (64, 66), (64, 67)]
REAL = bitsandbytes.optim.GlobalOptimManager.get_instance()


@pytest.fixture(params=[leanadam_bnb, bitsandbytes], ids=lambda library: library.__name__)
def library(request):
    return request.param


@pytest.fixture
def manager(library):
    return library.optim.GlobalOptimManager.get_instance()


@pytest.mark.parametrize("name", ["Embedding", "StableEmbedding"])
def test_the_embeddings_are_its_own(name):
    layers = []
    for library in (leanadam_bnb, bitsandbytes):
        torch.manual_seed(0)
        layers.append(layer := getattr(library.nn, name)(100, 64, 3, 0.5))
        layer.weight.data = layer.weight.data.bfloat16()
    assert_same(*((layer(torch.arange(9)), dict(layer.state_dict())) for layer in layers))
    for layer in layers:
        assert bits(train(optim.Adam8bit([layer.weight, *make_params()]), 1)) == [32, 8, 8, 32]


def test_overrides_made_after_the_optimizer_hold(manager):
    params, layer = make_params(shapes=SHAPES), torch.nn.Linear(64, 64, bias=False)
    optimizer = optim.AdamW8bit([*params, layer.weight])
    manager.override_config(params[0], "optim_bits", 32)
    manager.override_config(params[1:3], key_value_dict={"min_8bit_size": 4200, "is_sparse": True})
    manager.register_module_override(layer, "weight", {"optim_bits": 32})
    assert bits(train(optimizer, 1)) == [32, 32, 8, 8, 32]
    assert bits(optim.AdamW8bit(copies(params))) == [8] * 4


def test_an_override_can_narrow(manager):
    manager.override_config((params := make_params(shapes=SHAPES))[1], "optim_bits", 8)
    assert bits(train(optim.Lion32bit(params), 1)) == [32, 8, 32, 32]


def test_a_load_keeps_overridden_state_exact_and_a_later_override_still_holds(manager):
    saved = train(optim.AdamW32bit(make_params(shapes=SHAPES)), 2)
    optimizer = optim.AdamW8bit(params := copies(params_of(saved)))
    manager.override_config(params[0], "optim_bits", 32)
    optimizer.load_state_dict(through_a_file(saved.state_dict()))
    assert_same(optimizer.moments(params[0]), saved.moments(params_of(saved)[0]))
    manager.override_config(params[1], "optim_bits", 32)
    assert bits(train(optimizer, 1)) == [32, 32, 8, 8]


def test_registered_positions_serve_parameters_that_were_replaced(manager):
    manager.override_config((params := make_params(shapes=SHAPES))[1], "optim_bits", 32)
    manager.register_parameters(iter(params))
    assert bits(optim.AdamW8bit(copies(params))) == [8, 32, 8, 8]
    assert bits(optim.AdamW8bit(params[::-1])) == [8, 8, 32, 8]


def test_the_real_optimizers_overrides_dont_leak_into_ours():
    train(bitsandbytes.optim.AdamW8bit(bitsandbytes.nn.Embedding(100, 64).parameters()), 1)
    assert REAL.index2config
    assert bits(optim.AdamW8bit(make_params())) == [8, 8, 32]


@pytest.mark.parametrize("name", ["AdamW32bit", "Lion32bit"])
def test_hyperparameters_of_single_parameters_hold_under_a_scheduler(name, manager):
    optimizers = []
    for package, own_manager in ((optim, manager), (bitsandbytes.optim, REAL)):
        params = make_params(shapes=SHAPES)
        optimizers.append(getattr(package, name)([(f"p{n}", each) for n, each in enumerate(params)], weight_decay=0.5))
        own_manager.override_config(params[1:3], key_value_dict={"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.01})
        own_manager.override_config(params[3], "weight_decay", 0.0)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, lambda step: 50 / (step + 1)) for each in optimizers]
    for step in range(3):
        assert movement_error(*optimizers, 1, first=step) < 1e-5
        for scheduler in schedulers:
            scheduler.step()
    assert len(optimizers[0].state_dict()["param_groups"]) == 1


def test_a_copy_keeps_its_overrides(manager):
    optimizer = optim.AdamW8bit(params := make_params(shapes=SHAPES))
    manager.override_config(params[1], key_value_dict={"optim_bits": 32, "lr": 0.1})
    twin = copy.deepcopy(optimizer)
    assert_same(*(snapshot(train(each, 2)) for each in (twin, optimizer)))
    assert bits(twin) == [8, 32, 8, 8]


def trained(gradients, **override):
    optimizer = optim.AdamW8bit((network := make_network()).parameters(), gradients=gradients)
    optimizer.mng.override_config(network[0].weight, key_value_dict=override)
    for batch in batches(3):
        network(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(optimizer)


def test_gradients_taken_during_the_backward_pass_follow_overrides_or_refuse():
    assert_same(trained("offload", lr=0.1, optim_bits=32), trained("keep", lr=0.1, optim_bits=32))
    assert_same(trained("release", optim_bits=32), trained("keep", optim_bits=32))
    with pytest.raises(ValueError, match="can't follow GlobalOptimManager's override of lr"):
        trained("release", lr=0.1)


def test_a_compiled_step_follows_overrides_and_compiles_none_of_them():
    def run(wrap):
        params = make_params(shapes=SHAPES)
        REAL.override_config(params[1], "lr", 0.1)
        optimizer = optim.AdamW8bit(params)
        optimizer.step = wrap(optimizer.step)
        return snapshot(train(optimizer, 2))

    with torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True):
        assert_same(run(lambda step: torch.compile(step, backend="eager")), run(lambda step: step))
