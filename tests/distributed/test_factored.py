"""`AdamWFactored` on real gloo ranks, all in one launch."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

import leanadam
from support.networks import make_network
from support.ranks import on_ranks
from support.sharded_runs import results, resume, save, take_steps
from support.training import assert_same, make_params, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# Blocks that shards of columns keep and that they cut, a stack with empty shards, a convolution, and a vector.
SHAPES = ((68, 256), (67, 302), (3, 20, 128), (24, 8, 5, 5), (34,))
SPLITS = ("rows", "hybrid", "columns", "both")


def make(split, factory=leanadam.AdamWFactored, **options):
    params = torch.nn.ParameterList(make_params(shapes=SHAPES))
    model = torch.nn.Sequential(params)
    if split in ("rows", "hybrid"):
        sizes, names = ((4,), None) if split == "rows" else ((2, 2), ("replicas", "rows"))
        fully_shard(model, mesh=init_device_mesh("cpu", sizes, mesh_dim_names=names))
    elif split:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        for index, (param, dim) in enumerate(zip(params, (1, 1, 2, 1, 0), strict=True)):
            params[index] = torch.nn.Parameter(distribute_tensor(param.detach(), mesh["tensor"], [Shard(dim)]))
        if split == "both":
            fully_shard(model, mesh=mesh["data"])
    return model, factory(model.parameters(), lr=0.02, **options)


def run(split, save_in=None, resume_from=None, form="sharded", **options):
    """The weights and moments after two steps, where it saves or resumes, and after four."""
    model, optimizer = make(split, **options)
    resume(model, optimizer, resume_from, form) if resume_from else take_steps(model, optimizer, range(2))
    if save_in:
        save(model, optimizer, save_in, form)
    halfway = [[each.clone() for each in own] for own in results(model, optimizer)]
    take_steps(model, optimizer, range(2, 4))
    return halfway, results(model, optimizer)


def collectives():
    model, optimizer = make("rows")
    take_steps(model, optimizer, [0])
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        take_steps(model, optimizer, [1])
    return all_reduce.call_count


def through_backward(gradients):
    model = fully_shard(make_network(), mesh=init_device_mesh("cpu", (4,)))
    optimizer = leanadam.AdamWFactored(model.parameters(), gradients=gradients, factor_embeddings=True)
    for step in range(3):
        model(torch.full((2, 64), step + dist.get_rank() / 4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert "factored_int4" in {each.format for each in optimizer.memory().tensors}
    return results(model, optimizer)


def under_zero():
    model, _ = make(None)
    take_steps(model, ZeroRedundancyOptimizer(model.parameters(), leanadam.AdamWFactored, lr=0.02), range(4))
    return [param.detach() for param in model.parameters()]


def under_ddp():
    """Each rank has data of its own."""
    model = torch.nn.parallel.DistributedDataParallel(make_network())
    optimizer = leanadam.AdamWFactored(model.parameters())
    for step in range(2):
        model(torch.full((2, 64), step + dist.get_rank() / 4)).square().sum().backward()
        optimizer.step()
    return results(model, optimizer)


def on_four(folder):
    runs = {split: run(split, state="fp32") for split in SPLITS}
    for split in ("rows", "both"):
        runs[f"int4 {split}"] = run(split, save_in=folder / split)
        runs[f"{split} again"] = run(split, resume_from=folder / split)
        runs[f"{split} from one"] = run(split, resume_from=folder / "one")
    runs["rows from both"] = run("rows", resume_from=folder / "both")
    runs["columns from full"] = run("columns", resume_from=folder / "full.pt", form="full")
    runs["from adamw"] = run("both", resume_from=folder / "adamw", state="fp32")
    runs["to adamw"] = run("rows", resume_from=folder / "rows", factory=leanadam.AdamW)
    flat = FullyShardedDataParallel(make_network(), device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(RuntimeError, match="'adam_factored' rule needs whole tensors, and FSDP1 flattens them"):
        leanadam.AdamWFactored(flat.parameters())
    modes = [through_backward(mode) for mode in ("keep", "offload", "release")]
    return runs | {"collectives": collectives(), "modes": modes, "zero": under_zero(), "ddp": under_ddp()}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("factored")
    alone = {"fp32": run(None, state="fp32"), "int4": run(None, save_in=folder / "one")}
    run(None, save_in=folder / "full.pt", form="full")
    run(None, save_in=folder / "adamw", factory=leanadam.AdamW8bit)
    alone["from adamw"] = run(None, resume_from=folder / "adamw", state="fp32")
    first, *others = on_ranks(4, on_four, folder)
    assert_same(others, [first] * 3)  # which is all that DDP's replicas must do
    return alone | {f"from {split}": run(None, resume_from=folder / split) for split in ("rows", "both")}, first


def assert_close(actual, expected, budgets):
    """`budgets` are for the distance that the weights have moved, and for each moment."""
    for own, other, start in zip(actual, expected, make_params(shapes=SHAPES), strict=True):
        pairs = [(own[0] - start, other[0] - start), *zip(own[1:], other[1:], strict=True)]
        errors = [relative_error(*pair) for pair in pairs]
        assert all(error <= budget for error, budget in zip(errors, budgets, strict=True)), (own[0].shape, errors)


@pytest.mark.parametrize("split", SPLITS)
def test_the_sums_are_the_whole_matrixs(outcomes, split):
    alone, ranks = outcomes
    assert_close(ranks[split][1], alone["fp32"][1], [1e-5] * 3)


def test_shards_of_rows_round_as_one_process_does(outcomes):
    alone, ranks = outcomes
    assert_close(ranks["int4 rows"][1], alone["int4"][1], [0.01, 0.01, 1e-6])
    assert ranks["collectives"] == 1


@pytest.mark.parametrize("split", ["rows", "both"])
def test_a_resume_on_the_same_ranks_is_exact(outcomes, split):
    assert_same(outcomes[1][f"{split} again"], outcomes[1][f"int4 {split}"])


def test_state_goes_from_any_split_to_any_other(outcomes):
    alone, ranks = outcomes
    assert_same([ranks["rows from one"][0], alone["from rows"][0]], [alone["int4"][0], ranks["int4 rows"][0]])
    for loaded, saved in (
        (ranks["both from one"], alone["int4"]),
        (ranks["columns from full"], alone["int4"]),
        (ranks["rows from both"], ranks["int4 both"]),
        (alone["from both"], ranks["int4 both"]),
    ):
        assert_same(loaded[0][0], saved[0][0])
        assert_close(loaded[0], saved[0], [0, 0.3, 1e-6])  # where the blocks move, the momentum is rounded again


def test_a_sharded_run_switches_from_adamw_and_back(outcomes):
    alone, ranks = outcomes
    assert_close(ranks["from adamw"][1], alone["from adamw"][1], [0.02, 0.02, 1e-5])
    assert_same(ranks["to adamw"][0], ranks["int4 rows"][0])


def test_gradient_modes_and_zero_redundancy_change_no_bit(outcomes):
    alone, ranks = outcomes
    assert_same(ranks["modes"][1:], ranks["modes"][:1] * 2)
    assert_same(ranks["zero"], [weights for weights, _, _ in alone["int4"][1]])
