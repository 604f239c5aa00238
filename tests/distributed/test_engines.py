"""torch's own engines, in real processes on gloo."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import leanadam
from support import sharded_runs
from support.ranks import on_ranks
from support.sharded_runs import CONFIGURATIONS, make_model, take_steps
from support.training import assert_same, snapshot, through_a_file


def train_replicas(name, process_group, steps, saved=None):
    """Returns the first weights, each step's averaged gradients, and a checkpoint."""
    dtype = CONFIGURATIONS[name][1]
    torch.manual_seed(dist.get_rank())
    network = torch.nn.Linear(128, 64, dtype=dtype)
    optimizer = sharded_runs.make_optimizer(name, network)
    if saved:
        network.weight.data, network.bias.data = saved["weights"]
        optimizer.load_state_dict(saved)
    model = torch.nn.parallel.DistributedDataParallel(network, process_group=process_group)
    start, averaged = copy.deepcopy(network.state_dict()), []
    for _ in range(steps):
        model(torch.randn(4, 128, dtype=dtype)).square().mean().backward()
        averaged.append([param.grad.clone() for param in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
    return start, averaged, snapshot(optimizer)


def two_replicas_then_three():
    everything, pair = {}, dist.new_group([0, 1])
    for name in CONFIGURATIONS:
        begun = [train_replicas(name, pair, 2) if dist.get_rank() < 2 else None]
        dist.broadcast_object_list(begun)
        start, averaged, saved = begun[0]
        _, more, trained = train_replicas(name, None, 2, through_a_file(saved))
        everything[name] = start, averaged + more, trained
    return everything


def test_ddp_replicas_with_different_seeds_stay_identical_resume_on_other_ranks_and_equal_one_process():
    first, *others = on_ranks(3, two_replicas_then_three)
    assert_same(others, [first, first])
    for name, (start, averaged, trained) in first.items():
        model = torch.nn.Linear(128, 64, dtype=start["weight"].dtype)
        model.load_state_dict(start)
        optimizer = sharded_runs.make_optimizer(name, model)
        for grads in averaged:
            model.weight.grad, model.bias.grad = grads
            optimizer.step()
        assert_same(trained, snapshot(optimizer), name)
        assert (trained["weights"][0] != start["weight"]).float().mean() > 0.5, name


def under_zero():
    everything = {}
    for name, (factory, _, options) in CONFIGURATIONS.items():
        model = make_model(name)
        first, second = (ZeroRedundancyOptimizer(model.parameters(), factory, lr=0.01, **options) for _ in range(2))
        take_steps(model, first, range(2))
        first.consolidate_state_dict()
        saved = [through_a_file(first.state_dict()) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
        second.load_state_dict(through_a_file(saved[0]))
        take_steps(model, second, range(2, 4))
        assert not second.state, "the wrapper has a copy of its own"
        everything[name] = [param.detach() for param in model.parameters()], saved[0]

    converting = ZeroRedundancyOptimizer(make_model("int8").parameters(), leanadam.AdamW, state="int4")
    converting.load_state_dict(through_a_file(everything["int8"][1]))
    assert [(each["state"], each["lr"]) for each in converting.param_groups] == [("int4", 0.01)]
    assert {each.format for each in converting.optim.memory().tensors} <= {"int4", "fp32"}
    assert {int(each["step"]) for each in converting.optim.state.values()} <= {2}
    for mode in ("offload", "release"):
        with pytest.raises(ValueError, match=f"gradients='{mode}' doesn't work under a ZeRO wrapper: use FSDP2"):
            ZeroRedundancyOptimizer(make_model("int8").parameters(), leanadam.AdamW8bit, gradients=mode)
    return everything


@pytest.mark.parametrize("ranks", [2, 5], ids=["two ranks", "a rank with no parameter"])
def test_zero_equals_one_process_with_a_global_norm_and_resumes(ranks):
    for name, (weights, saved) in on_ranks(ranks, under_zero)[-1].items():
        model = make_model(name)
        take_steps(model, optimizer := sharded_runs.make_optimizer(name, model), range(2))
        assert_same(saved["state"], optimizer.state_dict()["state"], name)
        optimizer.load_state_dict(saved)
        take_steps(model, optimizer, range(2, 4))
        assert_same(weights, list(model.parameters()), name)


def own_parameters():
    own = torch.zeros(dist.get_rank(), requires_grad=True)
    own.grad = torch.full_like(own, 2.0)
    sharded = leanadam.AdamW(make_model("int8", "rows").parameters(), process_group=dist.group.WORLD)
    with pytest.raises(RuntimeError, match="Leave process_group out"):
        sharded.clip_grad_norm_(1.0)
    return leanadam.AdamW([own], process_group=dist.group.WORLD).clip_grad_norm_(1.0).item()


def test_a_process_group_makes_the_norm_global_unless_a_mesh_has_done_so():
    assert on_ranks(3, own_parameters) == pytest.approx([2 * 3**0.5] * 3)


def count_collectives():
    model = make_model("scaled", "rows", [(5, 3)] * 20)
    optimizer = leanadam.AdamWScale(model.parameters(), max_grad_norm=1.0)
    counts = []
    for step in range(2):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            take_steps(model, optimizer, [step])
        counts.append(all_reduce.call_count)
    return counts


def test_the_norm_all_rms_and_all_new_streams_take_one_collective_each():
    assert on_ranks(2, count_collectives) == [[3, 2], [3, 2]]
