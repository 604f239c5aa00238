"""FullyShardedDataParallel on real ranks. The scenarios for each number of ranks share one launch."""

import functools
import itertools
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullOptimStateDictConfig, ShardingStrategy, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import leanadam
from support.ranks import on_ranks
from support.training import assert_same, randn, relative_error, snapshot, through_a_file

OPTIONS = {
    "int8": {"state": "int8"},
    "swap": {"state": "lossless", "placement": "swap", "weights": "kahan"},
    "auto": {"state": "fp8", "placement": "auto"},
    "cpu": {"state": "int8", "placement": "cpu", "cpu_threads": 1},
    "disk": {"state": "int4", "placement": "disk", "offload_dir": tempfile.gettempdir(), "weights": "residual"},
}
SAVERS = (
    torch.optim.AdamW,
    functools.partial(leanadam.AdamW, amsgrad=True, weights="kahan"),
    functools.partial(leanadam.AdamW, placement="cpu", cpu_threads=1),
    functools.partial(leanadam.AdamW8bit, weights="residual"),
)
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


def resumes(original, name, folder, **keywords):
    def start():
        model = wrap(original, torch.bfloat16, **keywords)
        return model, leanadam.AdamW(model.parameters(), lr=0.01, **OPTIONS[name])

    model, optimizer = start()
    train(model, optimizer, range(2))
    own, whole = snapshot(optimizer), gathered(model, optimizer)
    outcome = {"whole": whole, "formats": [(each.elements, each.format) for each in optimizer.memory().tensors]}
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
    dcp.save({"optimizer": optimizer}, checkpoint_id=folder / "by rank")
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
    other, loader = start()
    dcp.load({"optimizer": loader}, checkpoint_id=folder / "by rank")
    outcome["by rank, through dcp"] = through_a_file(loader.state_dict()), own
    return outcome


def converts(original, folder):
    """Each saver's sharded checkpoint goes into a new optimizer that is told nothing about it."""
    outcomes = []
    for number, make in enumerate(SAVERS):
        model = wrap(original, torch.bfloat16)
        train(model, saver := make(model.parameters()), range(2))
        dcp.save(get_optimizer_state_dict(model, saver), checkpoint_id=(path := folder / str(number)))
        loader = leanadam.AdamW(model.parameters())
        model(torch.ones(128, dtype=torch.bfloat16)).sum().backward()  # so torch makes no state
        dcp.load(state := get_optimizer_state_dict(model, loader), checkpoint_id=path)
        set_optimizer_state_dict(model, loader, state)
        outcomes.append([gathered(model, each)["state"] for each in (loader, saver)])

    model.zero_grad()
    for name, mode in (("2", "exact"), ("3", "residual")):
        loader, copied = leanadam.AdamW(model.parameters()), StateDictOptions(cpu_offload=True)
        dcp.load(state := get_optimizer_state_dict(model, loader, options=copied), checkpoint_id=folder / name)
        with pytest.warns(RuntimeWarning, match=f"No extra bits.*weights='{mode}'"):
            set_optimizer_state_dict(model, loader, state)
    return outcomes


def clips(original, strategy, by_call, **keywords):
    model = wrap(original, sharding_strategy=strategy, **keywords)
    group = model.process_group if (original or keywords) and strategy != ShardingStrategy.NO_SHARD else None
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
    with_group = functools.partial(leanadam.AdamW, max_grad_norm=1.0, process_group=dist.group.WORLD)
    refused("FSDP1 ignores", partly, with_group)
    refused("Leave process_group out", wrap(original, sharding_strategy=ShardingStrategy.NO_SHARD), with_group)
    unsharded = wrap(True, sharding_strategy=ShardingStrategy.NO_SHARD)
    refused("none with a copy", unsharded, lambda params: with_group([each for each in params if each.ndim == 1]))

    train(model := wrap(original), optimizer := leanadam.AdamW8bit(model.parameters()), [0])
    with pytest.raises((AssertionError, RuntimeError)):  # FSDP1's own, on meeting codes
        FSDP.optim_state_dict(model, optimizer, optimizer.state_dict())
    FSDP.optim_state_dict(model, optimizer, optimizer.state_dict(spread=True))
    for move in (dcp.save, dcp.async_save, dcp.load):
        with pytest.raises((RuntimeError, dcp.CheckpointException), match="only one rank's shard"):
            move({"optimizer": optimizer.state_dict()}, checkpoint_id=folder)
    dist.all_gather_object(files := [None, None], through_a_file(optimizer.state_dict()))
    with pytest.raises(ValueError, match=f"shard of rank {1 - dist.get_rank()} of 2"):
        optimizer.load_state_dict(files[1 - dist.get_rank()])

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
        outcomes[original, "converts"] = converts(original, folder / f"{original} converts")
        outcomes[original, "refusals"] = refusals(original, folder / f"{original} int8" / "by rank")
    return outcomes


def reshards(folder, outcomes, **keywords):
    loaded = {}
    for original in (False, True):
        model = wrap(original, torch.bfloat16, **keywords)
        optimizer = leanadam.AdamW(model.parameters(), **OPTIONS["cpu"])
        load_gathered(model, optimizer, outcomes[not original])
        loaded[original] = [gathered(model, optimizer)]
        dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / f"{original} cpu")
        optimizer.state.clear()
        set_optimizer_state_dict(model, optimizer, state)
        loaded[original].append(gathered(model, optimizer))
    return loaded


def on_four_ranks(folder, saved):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh}
    outcomes = {"reshards": [reshards(folder, saved), reshards(folder, saved, **hybrid)]}
    for original in (False, True):
        outcomes[original, "clips"] = clips(original, ShardingStrategy.HYBRID_SHARD, False, device_mesh=mesh)
        outcomes[original, "resumes"] = resumes(original, "disk", folder / f"{original} hybrid", **hybrid)
    for original, group in itertools.product((True, False), (None, dist.group.WORLD)):
        model = wrap(original, **hybrid)
        with pytest.raises(RuntimeError, match="process_group=model"):
            train(model, leanadam.AdamW(model.parameters(), max_grad_norm=1.0, process_group=group), [0])
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*rank \d of 4"):
        dcp.load({"optimizer": leanadam.AdamW(model.parameters())}, checkpoint_id=folder / "False int8" / "by rank")
    return outcomes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fsdp1")


@pytest.fixture(scope="module")
def ranks(folder):
    return on_ranks(2, everything, folder)


@pytest.fixture(scope="module")
def saved(ranks):
    return {original: ranks[0][original, "cpu"]["whole"] for original in (False, True)}


@pytest.fixture(scope="module")
def four_ranks(folder, saved):
    return on_ranks(4, on_four_ranks, folder, saved)


def assert_one_encoding_apart(actual, expected, state):
    assert actual["state"].keys() == expected["state"].keys()
    for name, entry in expected["state"].items():
        assert actual["state"][name].keys() == entry.keys()
        for key, value in entry.items():
            error = {"int8": 0.03, "fp8": 0.15, "int4": 0.5}.get(state, 0) if key.startswith("exp_avg") else 0
            assert value.any()
            assert relative_error(actual["state"][name][key], value) <= error, (name, key)


@BOTH
@pytest.mark.parametrize("name", OPTIONS)
def test_large_shards_are_coded_and_each_ranks_state_dict_resumes_exactly(ranks, original, name):
    for outcome in (rank[original, name] for rank in ranks):
        assert {kind for size, kind in outcome["formats"] if size >= 4096} == {OPTIONS[name]["state"]}
        assert_same(*outcome["by rank"])
        assert_same(*outcome["by rank, through dcp"])


@BOTH
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("form", ["full", "sharded"])
def test_gathered_state_resumes_with_the_weights_extra_bits(ranks, original, name, form):
    outcome = ranks[1][original, name]
    assert len(outcome["whole"]["state"]["0.weight"]) == 3 + (name not in ("int8", "auto"))
    assert_one_encoding_apart(outcome[form], outcome["whole"], OPTIONS[name]["state"])


@BOTH
def test_a_sharded_checkpoint_brings_its_own_weight_mode_and_amsgrad_and_may_be_torchs(ranks, original):
    for loaded, saved in (run for rank in ranks for run in rank[original, "converts"]):
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0, check_dtype=False)


def test_gathered_state_loads_on_another_number_of_ranks(folder, saved, four_ranks):
    for loaded in (*on_ranks(1, reshards, folder, saved), *(run for rank in four_ranks for run in rank["reshards"])):
        for original, (full, sharded) in loaded.items():
            assert_one_encoding_apart(full, saved[not original], "int8")
            assert_one_encoding_apart(sharded, saved[original], "int8")


def assert_trained_as_one_process(runs, ranks):
    model = make_network()
    optimizer = leanadam.AdamW(model.parameters(), lr=0.01, eps=1e-3, max_grad_norm=0.01)
    norm = train(model, optimizer, range(3), range(ranks))
    for own_norm, weights in runs:
        assert own_norm == pytest.approx(norm, rel=1e-5)
        torch.testing.assert_close(weights, [param.detach() for param in model.parameters()], rtol=1e-5, atol=1e-7)


@BOTH
def test_it_trains_as_one_process_does_and_clips_by_the_global_norm(ranks, original):
    assert_trained_as_one_process([run for rank in ranks for run in rank[original, "clips"]], 2)


@BOTH
def test_hybrid_sharding_trains_clips_and_resumes_with_its_replicas_alike(four_ranks, original):
    assert_trained_as_one_process([rank[original, "clips"] for rank in four_ranks], 4)
    outcomes = [rank[original, "resumes"] for rank in four_ranks]
    for outcome, replica in zip(outcomes, outcomes[2:] + outcomes[:2], strict=True):
        assert_same(*outcome["by rank"])
        assert_same(*outcome["by rank, through dcp"])
        assert_same(outcome["by rank"][0]["weights"], replica["by rank"][0]["weights"])
        for form in ("full", "sharded"):
            assert_one_encoding_apart(outcome[form], outcome["whole"], "int4")


@BOTH
def test_what_flat_shards_would_get_wrong_is_refused_on_every_rank_before_a_step(ranks, original):
    assert [rank[original, "refusals"] for rank in ranks] == [True, True]
