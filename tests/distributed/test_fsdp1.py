"""FullyShardedDataParallel on two real ranks. All scenarios share one pair of processes."""

import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import FullOptimStateDictConfig, ShardingStrategy, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import leanadam
from support.ranks import on_ranks
from support.training import assert_same, randn, relative_error, snapshot, through_a_file

OPTIONS = {
    "int8": {"state": "int8"},
    "swap": {"state": "lossless", "placement": "swap", "weights": "kahan"},
    "cpu": {"state": "int8", "placement": "cpu", "cpu_threads": 1},
    "disk": {"state": "int4", "placement": "disk", "offload_dir": tempfile.gettempdir(), "weights": "residual"},
}
BOTH = pytest.mark.parametrize("original", [False, True], ids=["flat", "use_orig_params"])


def make_network(dtype=torch.float32):
    """The first matrix is split between the ranks, and each of the other tensors is on one alone."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 161), nn.Tanh(), nn.Linear(161, 33)).to(dtype)


def wrap(original, dtype=torch.float32, **keywords):
    return FSDP(make_network(dtype), device_id=torch.device("cpu"), use_orig_params=original, **keywords)


def train(model, optimizer, steps, ranks=None, clip=None):
    ranks = ranks or [dist.get_rank()]
    for step in steps:
        batch = torch.cat([randn((4, 128), 10 * step + rank) for rank in ranks])
        model(batch.to(next(model.parameters()).dtype)).square().mean().backward()
        if clip:
            optimizer.clip_grad_norm_(clip)
        norm = optimizer.step() or getattr(optimizer, "grad_norm", None)
        optimizer.zero_grad()
    return norm


def whole_weights(model):
    with FSDP.summon_full_params(model):
        return [param.detach().clone() for param in model.parameters()]


def gathered(model, optimizer):
    # On a CPU, FSDP1's offload_to_cpu makes no copy, and all of a parameter's tensors end up as one.
    config = FullOptimStateDictConfig(offload_to_cpu=False, rank0_only=False)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, optim_state_dict_config=config):
        return through_a_file(FSDP.optim_state_dict(model, optimizer))


def load_gathered(model, optimizer, saved):
    config = FullOptimStateDictConfig(rank0_only=False)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, optim_state_dict_config=config):
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, saved))


def resumes(original, name, folder):
    def start(**keywords):
        model = wrap(original, torch.bfloat16, **keywords)
        return model, leanadam.AdamW(model.parameters(), lr=0.01, **OPTIONS[name])

    model, optimizer = start()
    train(model, optimizer, range(2))
    own, whole = snapshot(optimizer), gathered(model, optimizer)
    outcome = {"whole": whole, "formats": [(each.elements, each.format) for each in optimizer.memory().tensors]}
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
    train(model, optimizer, range(2, 4))

    other, loader = start()
    for param, saved in zip(other.parameters(), own.pop("weights"), strict=True):
        param.data.copy_(saved)
    loader.load_state_dict(own)
    train(other, loader, range(2, 4))
    outcome["by rank"] = snapshot(loader), snapshot(optimizer)

    load_gathered(other, loader, whole)
    outcome["full"] = gathered(other, loader)
    other, loader = start()
    with FSDP.state_dict_type(other, StateDictType.SHARDED_STATE_DICT):  # as accelerate does
        dcp.load(state := FSDP.optim_state_dict(other, loader), checkpoint_id=folder)
        loader.load_state_dict(FSDP.optim_state_dict_to_load(other, loader, state))
    outcome["sharded"] = gathered(other, loader)
    if name == "disk":
        automatic = leanadam.AdamW((other := wrap(original, torch.bfloat16)).parameters(), state="int4")
        dcp.load(state := get_optimizer_state_dict(other, automatic), checkpoint_id=folder)
        with pytest.warns(RuntimeWarning, match="No extra bits"):
            set_optimizer_state_dict(other, automatic, state)
    return outcome


def clips(original, strategy, by_call):
    model = wrap(original, sharding_strategy=strategy)
    group = model.process_group if original and strategy != ShardingStrategy.NO_SHARD else None
    limit = None if by_call else 0.01
    optimizer = leanadam.AdamW(model.parameters(), lr=0.01, eps=1e-3, max_grad_norm=limit, process_group=group)
    optimizer.step()  # as a resume does, before the first forward pass
    return train(model, optimizer, range(3), clip=0.01 * by_call), whole_weights(model)


def refusals(original, folder):
    def refused(pattern, model, make):
        before = whole_weights(model)
        with pytest.raises(RuntimeError, match=pattern):
            train(model, make(model.parameters()), [0])
        assert_same(whole_weights(model), before)

    refused(r"whole tensors.*fully_shard", wrap(original), leanadam.AdamWScale)
    for mode in ("offload", "release"):
        refused(rf"{mode}.*FSDP1", wrap(original), lambda params, mode=mode: leanadam.AdamW(params, gradients=mode))
    network = make_network()
    partly = FSDP(network, device_id=torch.device("cpu"), use_orig_params=original, ignored_modules=[network[2]])
    for model in (partly, wrap(True)):
        refused(r"process_group=model", model, lambda params: leanadam.AdamW(params, max_grad_norm=1.0))

    train(model := wrap(original), optimizer := leanadam.AdamW8bit(model.parameters()), [0])
    with pytest.raises((AssertionError, RuntimeError)):  # FSDP1's own, on meeting codes
        FSDP.optim_state_dict(model, optimizer, optimizer.state_dict())
    FSDP.optim_state_dict(model, optimizer, optimizer.state_dict(spread=True))
    for move in (dcp.save, dcp.load):
        with pytest.raises(RuntimeError, match="only one rank's shard"):
            move({"optimizer": optimizer}, checkpoint_id=folder)

    early = leanadam.AdamWScale((network := make_network()).parameters())
    late = FSDP(network, device_id=torch.device("cpu"), use_orig_params=True)
    refused("whole tensors", late, lambda _: early)
    return True


def everything(folder):
    outcomes = {}
    for original in (False, True):
        for name in OPTIONS:
            outcomes[original, name] = resumes(original, name, folder / f"{original} {name}")
        outcomes[original, "clips"] = [
            clips(original, ShardingStrategy.FULL_SHARD, by_call=False),
            clips(original, ShardingStrategy.SHARD_GRAD_OP, by_call=True),
            clips(original, ShardingStrategy.NO_SHARD, by_call=False),
        ]
        outcomes[original, "refusals"] = refusals(original, folder / f"{original} int8")
    return outcomes


def on_one_rank(folder, outcomes):
    loaded = {}
    for original in (False, True):
        model = wrap(original, torch.bfloat16)
        optimizer = leanadam.AdamW(model.parameters(), **OPTIONS["cpu"])
        load_gathered(model, optimizer, outcomes[not original])
        loaded[original] = [gathered(model, optimizer)]
        dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / f"{original} cpu")
        optimizer.state.clear()
        set_optimizer_state_dict(model, optimizer, state)
        loaded[original].append(gathered(model, optimizer))
    return loaded


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fsdp1")


@pytest.fixture(scope="module")
def ranks(folder):
    return on_ranks(2, everything, folder)


def assert_one_encoding_apart(actual, expected, state):
    assert actual["state"].keys() == expected["state"].keys()
    for name, entry in expected["state"].items():
        assert actual["state"][name].keys() == entry.keys()
        for key, value in entry.items():
            error = {"int8": 0.03, "int4": 0.5}.get(state, 0) if key.startswith("exp_avg") else 0
            assert value.any()
            assert relative_error(actual["state"][name][key], value) <= error, (name, key)


@BOTH
@pytest.mark.parametrize("name", OPTIONS)
def test_large_shards_are_coded_and_each_ranks_state_dict_resumes_exactly(ranks, original, name):
    for outcome in (rank[original, name] for rank in ranks):
        assert {kind for size, kind in outcome["formats"] if size >= 4096} == {OPTIONS[name]["state"]}
        assert_same(*outcome["by rank"])


@BOTH
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("form", ["full", "sharded"])
def test_gathered_state_resumes_with_the_weights_extra_bits(ranks, original, name, form):
    outcome = ranks[1][original, name]
    assert len(outcome["whole"]["state"]["0.weight"]) == 3 + (name != "int8")
    assert_one_encoding_apart(outcome[form], outcome["whole"], OPTIONS[name]["state"])


def test_gathered_state_loads_on_another_number_of_ranks(ranks, folder):
    saved = {original: ranks[0][original, "cpu"]["whole"] for original in (False, True)}
    for original, (full, sharded) in on_ranks(1, on_one_rank, folder, saved)[0].items():
        assert_one_encoding_apart(full, saved[not original], "int8")
        assert_one_encoding_apart(sharded, saved[original], "int8")


@BOTH
def test_it_trains_as_one_process_does_and_clips_by_the_global_norm(ranks, original):
    model = make_network()
    norm = train(model, leanadam.AdamW(model.parameters(), lr=0.01, eps=1e-3, max_grad_norm=0.01), range(3), [0, 1])
    for own_norm, weights in (run for rank in ranks for run in rank[original, "clips"]):
        assert own_norm == pytest.approx(norm, rel=1e-5)
        torch.testing.assert_close(weights, [param.detach() for param in model.parameters()], rtol=1e-5, atol=1e-7)


@BOTH
def test_what_flat_shards_would_get_wrong_is_refused_on_every_rank_before_a_step(ranks, original):
    assert [rank[original, "refusals"] for rank in ranks] == [True, True]
