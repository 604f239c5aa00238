"""Muon on real gloo ranks, in one launch for each number of them."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import leanadam
from leanadam.rules.muon import NewtonSchulz
from support.networks import batches, make_network
from support.ranks import on_ranks
from support.sharded_runs import results, resume, save, take_steps
from support.training import assert_same, make_params, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# More of one shape than there are ranks, uneven and empty shards, a convolution, a stack, and last what gets AdamW.
SHAPES = [*[(36, 130)] * 5, (1, 4100), (35, 131), (24, 8, 5, 5), (4, 34, 38), (64, 128)]


def make(split, state):
    params = torch.nn.ParameterList(make_params(shapes=SHAPES))
    model, ranks = torch.nn.Sequential(params), dist.get_world_size() if split else 1
    if split in ("rows", "hybrid"):
        sizes, names = ((ranks,), None) if split == "rows" else ((2, ranks // 2), ("replicas", "rows"))
        fully_shard(model, mesh=init_device_mesh("cpu", sizes, mesh_dim_names=names))
    elif split:  # tensor parallelism along this dimension, under FSDP2
        mesh = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("data", "tensor"))
        for index, param in enumerate(params):
            placement = Shard(0 if split == "rows twice" and len(param) % 2 == 0 else 1)
            params[index] = torch.nn.Parameter(distribute_tensor(param.detach(), mesh["tensor"], [placement]))
        if split != "columns":
            fully_shard(model, mesh=mesh["data"])
    *plain, stack, last = model.parameters()
    groups = [{"params": plain}, {"params": [stack], "stacked": True}, {"params": [last], "rule": "adam"}]
    return model, leanadam.Muon(groups, lr=0.02, state=state)


def run(split, state="fp32", save_in=None, resume_from=None):
    """The weights and moments after four steps, and how many matrices this rank has orthogonalised in the last."""
    model, optimizer = make(split, state)
    if resume_from:
        resume(model, optimizer, resume_from)
    else:
        take_steps(model, optimizer, range(2))
    if save_in:
        save(model, optimizer, save_in)
    take_steps(model, optimizer, [2])
    with mock.patch.object(NewtonSchulz, "apply", autospec=True, side_effect=NewtonSchulz.apply) as apply:
        take_steps(model, optimizer, [3])
    return results(model, optimizer), sum(len(call.args[1]) for call in apply.call_args_list)


def refusals():
    def under_release():
        model = fully_shard(make_network(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer = leanadam.Muon(leanadam.muon_groups(model), gradients="release")
        model(torch.ones(2, 64)).sum().backward()
        optimizer.step()

    def flattened(use_orig_params):
        return FullyShardedDataParallel(make_network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)

    messages = []
    for attempt in (
        lambda: leanadam.muon_groups(flattened(True)),
        lambda: leanadam.Muon(flattened(True).parameters()),
        lambda: leanadam.Muon(flattened(False).parameters()),
        under_release,
    ):
        with pytest.raises(RuntimeError) as error:
            attempt()
        messages.append(str(error.value))
    return messages


def under_zero():
    outcomes = []
    for factory in (leanadam.Muon8bit, functools.partial(ZeroRedundancyOptimizer, optimizer_class=leanadam.Muon8bit)):
        model = make_network()
        take_steps(model, factory(leanadam.muon_groups(model), lr=0.02, eps=0.01, adam_betas=(0.5, 0.6)), range(3))
        outcomes.append(model.state_dict())
    return outcomes


def under_ddp():
    """Beside a model that is given the averaged gradients."""
    models = DistributedDataParallel(make_network()), make_network()
    optimizers = [leanadam.Muon8bit(leanadam.muon_groups(model), lr=0.02) for model in models]
    for batch in batches(2):
        models[0](batch + dist.get_rank()).square().mean().backward()
        for replica, param in zip(*(model.parameters() for model in models), strict=True):
            param.grad = replica.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [[param.detach() for param in model.parameters()] for model in models]


def on_four(folder):
    runs = {split: run(split) for split in ("rows", "hybrid", "columns", "both", "rows twice")}
    runs["int8"] = run("rows", "int8", save_in=folder / "four")
    runs["from one"] = run("rows twice", "int8", resume_from=folder / "one")
    runs["ddp"] = under_ddp()
    return runs, under_zero(), refusals()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, threads = tmp_path_factory.mktemp("muon"), torch.get_num_threads()
    torch.set_num_threads(1)  # as on the ranks
    try:
        alone = {"fp32": run(None)[0], "int8": run(None, "int8", save_in=folder / "one")[0]}
        ranks = on_ranks(4, on_four, folder)
        return alone | {"from four": run(None, "int8", resume_from=folder / "four")[0]}, ranks
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("split", "copies"), [("rows", 1), ("hybrid", 2), ("columns", 2), ("both", 1), ("rows twice", 1)]
)
def test_the_ranks_share_out_whole_matrices_and_get_one_processs_bits(outcomes, split, copies):
    alone, ranks = outcomes
    for runs, _, _ in ranks:
        assert_same(runs[split][0], alone["fp32"])
    counts = [runs[split][1] for runs, _, _ in ranks]
    assert sum(counts) == 12 * copies
    assert max(counts) <= (8 if copies > 1 else 6)


def test_8_bit_state_goes_from_any_number_of_ranks_to_any_other(outcomes):
    alone, ((runs, _, _), *_) = outcomes
    assert_same([runs["int8"][0], alone["from four"]], [alone["int8"]] * 2)
    starts = make_params(shapes=SHAPES)
    for (ours, *_), (theirs, *_), start in zip(runs["from one"][0], alone["int8"], starts, strict=True):
        assert relative_error(ours - start, theirs - start) < 0.05  # where columns are split, the blocks move


def test_ddp_replicas_stay_alike_and_get_one_processs_bits(outcomes):
    replicas, alone = zip(*(runs["ddp"] for runs, _, _ in outcomes[1]), strict=True)
    assert_same(list(replicas), [alone[0]] * 4)
    assert not torch.equal(alone[0][0], make_network()[0].weight)


def test_zero_redundancy_changes_no_bit(outcomes):
    for _, (plain, wrapped), _ in outcomes[1]:
        assert_same(wrapped, plain)


def test_flat_shards_and_release_are_refused_on_every_rank(outcomes):
    for _, _, (*flat, release) in outcomes[1]:
        assert all("FSDP1" in message and "FSDP2" in message for message in flat)
        assert "gradients='offload'" in release


def under_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import leanadam_fairseq  # noqa: F401  DeepSpeed imports the installed fairseq
    from support import deepspeed_runs as runs

    def muon(groups, **_):
        params = [param for group in groups for param in group["params"]]
        return leanadam.Muon([{"params": [each], "rule": "muon" if each.ndim > 1 else "adam"} for each in params])

    return [runs.refused_directly(runs.make_config(stage), kind=muon) for stage in (1, 2, 3)]


@pytest.mark.full
def test_deepspeeds_zero_is_refused_before_any_change():
    for message, is_unchanged in on_ranks(1, under_deepspeed)[0]:
        assert "'muon' rule needs whole tensors" in message
        assert is_unchanged
