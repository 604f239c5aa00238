"""fairseq's distributed backends, on two ranks and on one device. All runs on two ranks share a pair of processes."""

import re
import sys

import pytest
import torch

import fairseq_fully_sharded
from leanadam.formats import FORMATS_BY_ID
from support import fairseq_runs
from support.fairscale_on_cpu import fairscale_on_cpu
from support.fairseq_runs import outcome, train
from support.ranks import on_ranks
from support.training import assert_same, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

# A large epsilon keeps fp16's noise in tiny gradients from becoming whole steps.
COMMON = "--dropout 0 --clip-norm 0.1 --adam-eps 1e-4 --weight-decay 0.1"
SHARDED = f"{fairseq_fully_sharded.SHARDING} --checkpoint-activations --optimizer cpu_adam {COMMON}"
RUNS = {
    "gathered": SHARDED,
    "gathered int8": f"{SHARDED} --state int8",
    "shards int8": f"{SHARDED} --state int8 --use-sharded-state",
    "ddp": f"--ddp-backend pytorch_ddp --optimizer adamw_8bit {COMMON}",
}
REPLICATING = {
    "pytorch_ddp": f"--ddp-backend pytorch_ddp {COMMON}",
    "legacy_ddp": f"--ddp-backend legacy_ddp {COMMON}",
    "zero": f"--ddp-backend legacy_ddp --zero-sharding os {COMMON}",
}
WHOLE_TENSORS = ("adamw_scale", "adamw_factored", "lean_muon")
FULL_ONLY = {(name, rule) for name in ("pytorch_ddp", "legacy_ddp") for rule in WHOLE_TENSORS[1:]}
# Either way, an update takes the same two batches.
TWO = "--batch-size 2 --required-batch-size-multiple 1 --distributed-backend gloo"
ONE = "--batch-size 2 --required-batch-size-multiple 1 --update-freq 2"
HALFWAY = "checkpoint_1_2.pt"


def train_and_resume(data, folder, flags):
    train(data, folder, flags)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    train(data, folder / "resumed", flags, resume_from=folder)


def copy_for_other_ranks(source, target, batches_done):
    """fairseq counts the batches of one rank, so other ranks would go on from another place in the data."""
    saved = torch.load(source / HALFWAY)
    saved["extra_state"]["train_iterator"]["iterations_in_epoch"] = batches_done
    target.mkdir()
    torch.save(saved, target / HALFWAY)


def recipe_losses(*arguments):
    from fairseq.trainer import Trainer

    losses, step = [], Trainer.train_step

    def recorded_step(trainer, samples):
        assert trainer.is_fsdp
        output = step(trainer, samples)
        losses.append(output["loss"])
        return output

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(Trainer, "train_step", recorded_step)
        patches.setattr(fairseq_fully_sharded, "has_gpu", lambda: True)
        patches.setattr(fairseq_fully_sharded, "fairseq", fairseq_runs.fairseq)
        fairseq_fully_sharded.main(["--small", "--steps", "8", *map(str, arguments)])
    return losses


def legacy_ddp_runs(data, folder):
    for name, flags in {
        "replicated": "--optimizer adamw_8bit --state-overrides fc1:int4",
        "sharded": "--optimizer adamw_8bit --state-overrides fc1:int4 --zero-sharding os",
        "sharded fp16": "--optimizer cpu_adam --fp16-adam-stats --zero-sharding os "
        "--memory-efficient-fp16 --fp16-init-scale 4",
    }.items():
        flags += " --ddp-backend legacy_ddp --distributed-backend gloo --clip-norm 0.1"
        train(data, folder / name, flags)
        train(data, folder / f"{name}, resumed", flags, resume_from=folder / name)
    train(
        data, folder / "converted", flags.replace("cpu_adam --fp16-adam-stats", "adamw_4bit"), resume_from=folder / name
    )


def replicating_runs(data, folder, left_out):
    """Each backend goes on from one rank's checkpoint, under three placements, and trains with the other rules."""
    for name, flags in REPLICATING.items():
        for placement in ("device", "swap", "disk"):
            options = f"--optimizer adamw_8bit --placement {placement}"
            options += f" --offload-dir {folder} --cpu-threads 1" * (placement == "disk")
            train(data, folder / name / placement, f"{flags} {TWO} {options}", resume_from=folder / "ddp for two")
        for rule in (rule for rule in WHOLE_TENSORS if (name, rule) not in left_out):
            train(data, folder / name / rule, f"{flags} {TWO} --optimizer {rule}")


def two_ranks(data, folder, left_out):
    legacy_ddp_runs(data, folder)
    train(data, folder / "two/zero", f"{REPLICATING['zero']} {TWO} --optimizer adamw_8bit")
    with fairscale_on_cpu():
        replicating_runs(data, folder, left_out)
        for name, flags in RUNS.items():
            train_and_resume(data, folder / "two" / name, f"{flags} {TWO}")
        train(data, folder / "one to two", f"{SHARDED} {TWO}", resume_from=folder / "for two")
        train(data, folder / "stock", f"{SHARDED} {TWO} --optimizer adam", resume_from=folder / "two/gathered int8")
        return recipe_losses("--text", data / "text.en", "--distributed-backend", "gloo")


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory, request):
    left_out = () if request.config.getoption("full") else FULL_ONLY
    folder = tmp_path_factory.mktemp("engines")
    with fairscale_on_cpu(), pytest.MonkeyPatch.context() as patches:
        patches.delitem(sys.modules, "pytest")  # with which fairscale would do without a process group
        for name in ("gathered", "shards int8"):
            train_and_resume(data, folder / "one" / name, f"{RUNS[name]} {ONE}")
        train(data, folder / "one/ddp", f"{RUNS['ddp']} {ONE}")
        for rule in WHOLE_TENSORS:
            train(data, folder / "one" / rule, f"{COMMON} {ONE} --optimizer {rule}")
        copy_for_other_ranks(folder / "one/ddp", folder / "ddp for two", batches_done=2)
        losses = {"one": recipe_losses("--text", data / "text.en")}
        copy_for_other_ranks(folder / "one/gathered", folder / "for two", batches_done=2)
        losses["two"] = on_ranks(2, two_ranks, data, folder, left_out, join_group=False)[0]
        copy_for_other_ranks(folder / "two/gathered", folder / "for one", batches_done=4)
        train(data, folder / "two to one", f"{SHARDED} {ONE}", resume_from=folder / "for one")
        copy_for_other_ranks(folder / "two/zero", folder / "zero for one", batches_done=4)
        train(data, folder / "zero to one", f"{RUNS['ddp']} {ONE}", resume_from=folder / "zero for one")
        one_more = f"--max-update 5 --restore-file {folder}/stock/checkpoint_last.pt"
        train(data, folder / "from stock", f"{SHARDED} {ONE} --state int8 {one_more}")
    return folder, losses


def progress(folder, start):
    """How far the layers' matrices have moved since the checkpoint halfway through the run in `start`."""
    before, after = outcome(start, HALFWAY)["model"], outcome(folder)["model"]
    return torch.cat([(after[key] - before[key]).flatten() for key in before if re.search(r"fc\d.weight", key)])


@pytest.mark.parametrize("ranks", ["one", "two"])
def test_fairseqs_own_example_learns(runs, ranks):
    losses = runs[1][ranks]
    assert len(losses) == 8
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("name", ["one/gathered", "two/gathered", "two/ddp"])
def test_a_whole_checkpoint_resumes_exactly(runs, name):
    assert_same(outcome(runs[0] / name / "resumed"), outcome(runs[0] / name))


@pytest.mark.parametrize(("ranks", "rank"), [("one", 0), ("two", 0), ("two", 1)])
def test_each_ranks_file_holds_int8_state_and_resumes_exactly(runs, ranks, rank):
    folder = runs[0] / ranks / "shards int8"
    unbroken, resumed = (torch.load(each / f"checkpoint_last-shard{rank}.pt") for each in (folder, folder / "resumed"))
    _, *layers = unbroken["last_optimizer_state"]["state"].values()  # the first is the embeddings', which are tiny
    assert [(FORMATS_BY_ID[entry["format"]].name, entry["step"]) for entry in layers] == [("int8", 4)] * 2
    assert_same(resumed["last_optimizer_state"], unbroken["last_optimizer_state"])
    shards = [key for key in unbroken["model"] if "flat_param" in key]
    assert len(shards) == 3
    assert_same(*([each["model"][key] for key in shards] for each in (resumed, unbroken)))


@pytest.mark.parametrize(
    ("run", "reference", "start", "most"),
    [
        ("two/gathered", "one/gathered", "one/gathered", 0.02),
        ("two/ddp", "one/ddp", "one/ddp", 0.02),
        ("one to two", "one/gathered", "one/gathered", 0.02),
        ("two to one", "two/gathered", "two/gathered", 0.02),
        ("zero to one", "two/zero", "two/zero", 0.02),
        *((f"{name}/device", "one/ddp", "one/ddp", 0.02) for name in REPLICATING),
        *(
            pytest.param(
                f"{name}/{rule}", *[f"one/{rule}"] * 2, 0.02, marks=[pytest.mark.full] * ((name, rule) in FULL_ONLY)
            )
            for name in REPLICATING
            for rule in WHOLE_TENSORS
        ),
        ("two/gathered int8", "two/gathered", "two/gathered", 0.05),
        ("two/gathered int8/resumed", "two/gathered int8", "two/gathered int8", 0.05),
    ],
)
def test_a_run_takes_the_steps_of_its_reference(runs, run, reference, start, most):
    folder = runs[0]
    error = relative_error(*(progress(folder / each, folder / start) for each in (run, reference)))
    assert error < most


@pytest.mark.parametrize("placement", ["swap", "disk"])
@pytest.mark.parametrize("name", REPLICATING)
def test_a_placement_changes_no_bit_under_a_backend_that_replicates_the_model(runs, name, placement):
    placed, plain = (outcome(runs[0] / name / each) for each in (placement, "device"))
    assert_same([placed["model"], placed["state"]], [plain["model"], plain["state"]])
    assert {FORMATS_BY_ID[entry["format"]].name for entry in placed["state"].values()} == {"fp32", "int8"}


def test_gathered_state_goes_to_the_stock_adam_and_back(runs):
    names = ("two/gathered int8", "stock", "from stock")
    ours, stock, back = (outcome(runs[0] / name)["state"] for name in names)
    assert [{entry["step"] for entry in each.values()} for each in (ours, stock, back)] == [{4}, {4}, {5}]
    squares = [torch.cat([entry["exp_avg_sq"].flatten() for entry in each.values()]) for each in (ours, stock, back)]
    assert relative_error(squares[1], squares[0]) < 0.2
    assert (squares[2] >= 0.8 * squares[1]).float().mean() > 0.95  # one step can only add to them


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        ("--not-fsdp-flatten-parameters", ValueError, "add --use-sharded-state"),
        ("--optimizer adamw_factored", AssertionError, "only compatible with pointwise"),
        ("--optimizer adamw_scale", AssertionError, "only compatible with pointwise"),
        ("--optimizer lean_muon", ValueError, "whole matrices.*use pytorch_ddp"),
    ],
)
def test_what_cannot_be_fully_sharded_is_refused(data, tmp_path, flags, error, message):
    with fairscale_on_cpu(), pytest.raises(error, match=message):
        train(data, tmp_path, f"{SHARDED} {flags}")


def test_zero_sharding_changes_no_bit_and_resumes(runs):
    folder = runs[0]
    for name in ("replicated", "sharded", "sharded fp16"):
        assert_same(outcome(folder / f"{name}, resumed"), outcome(folder / name))
    for key in ("model", "state"):
        assert_same(outcome(folder / "sharded")[key], outcome(folder / "replicated")[key])
    assert {FORMATS_BY_ID[entry["format"]].name for entry in outcome(folder / "converted")["state"].values()} == {
        "fp32",
        "int4",
    }
