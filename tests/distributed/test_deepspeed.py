"""DeepSpeed's ZeRO on two ranks. Importing it and the trainers costs more than the runs, so they are one test."""

import gc
import itertools
import os
import re

import pytest
import torch
import torch.distributed as dist

import leanadam
from support.ranks import on_ranks

EVERY_SETUP = list(itertools.product((1, 2, 3), (False, True)))
"""The stage, and whether `offload_optimizer` is on."""


def run_everything(folder, setups):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import leanadam_fairseq  # noqa: F401  as `leanadam-fairseq enable` does: DeepSpeed imports the installed fairseq
    from support import deepspeed_runs

    gc.freeze()  # DeepSpeed collects garbage often
    ranks = on_ranks(2, on_each_rank, deepspeed_runs, folder, setups, start_method="fork")
    return ranks, on_ranks(1, on_one_rank, deepspeed_runs, folder, setups, start_method="fork")[0]


def on_each_rank(runs, folder, setups):
    folders, config = (folder / str(number) for number in itertools.count()), runs.make_config
    bf16, wide_sums = {"bf16": {"enabled": True}}, {"data_types": {"grad_accum_dtype": "fp32"}}
    fp16 = {"fp16": {"enabled": True, "initial_scale_power": 14, "hysteresis": 1}}
    block, forced = {"optimizer": {"type": "AdamW"}}, {"zero_force_ds_cpu_optimizer": True}
    on_disk = {"placement": "disk", "offload_dir": folder, "cpu_threads": 1}
    int8 = {("directly", *each): runs.directly(next(folders), config(*each)) for each in EVERY_SETUP}
    int8["beside an optimizer block"] = runs.directly(next(folders), config(3, True, **block), **on_disk)
    int8["swap"] = runs.directly(next(folders), config(2), placement="swap")
    int8["cpu"] = runs.directly(next(folders), config(1), placement="cpu", cpu_threads=1)
    for setup in setups:
        allowed = config(*setup, zero_force_ds_cpu_optimizer=False)
        int8[("accelerate", *setup)] = runs.through_accelerate(next(folders), allowed)
        int8[("Trainer", *setup)] = runs.through_the_trainer(next(folders), config(*setup))
        int8[("Lightning", *setup)] = runs.through_lightning(next(folders), *setup)
    int8["Trainer, no patch"] = runs.through_the_trainer(next(folders), config(2, True), "no patch")
    return {
        "int8": int8,
        "fp32": runs.directly(next(folders), config(2), kind=leanadam.AdamW),
        "bf16": [runs.directly(next(folders), each) for each in (config(3, **bf16), config(1, **bf16, **wide_sums))],
        "fp16": [runs.directly(next(folders), config(*setup, **fp16)) for setup in setups],
        "codes": [runs.save_for_other_ranks(folder / f"stage {stage}", stage) for stage in dict(setups)],
        "monitored": [runs.monitored(config(stage)) for stage in (2, 3)],
        "logged skips": runs.skips_in_logs(next(folders), config(2, **fp16)),
        "equal partitions": runs.streams_of_equal_partitions(),
        "interchange": runs.to_and_from_torchs_adamw(next(folders)),
        "embedding_state": runs.with_embedding_state(next(folders)),
        "recipe": runs.the_recipe(next(folders)),
        "replaced": [
            runs.refusal(runs.through_accelerate, next(folders), config(2, True)),
            runs.refused_by_the_trainer(next(folders), config(2, True, **forced)),
        ],
        "block": [
            runs.refused_by_the_trainer(next(folders), config(2, **block), each) for each in ("name", "no patch")
        ],
        "Lightning's block": [runs.refusal(runs.lightning_with_a_block, each) for each in (None, leanadam.Lion8bit)],
        "not ours": runs.lightning_with_a_block(torch.optim.SGD),
        "built": runs.refused_by_the_trainer(next(folders), config(2), "built"),
    }


def on_one_rank(runs, folder, setups):
    saved = [(folder / f"stage {stage}", stage) for stage in dict(setups)]
    return {
        "refusals": refusals(runs),
        "elastic": runs.refused_when_saving(folder / "elastic", runs.make_config(2, zero={"elastic_checkpoint": True})),
        "universal": [runs.resume_on_other_ranks(*each) for each in saved],
        "not universal": [runs.refused_on_other_ranks(*each) for each in saved],
    }


def muon(groups, **options):
    matrices, vectors = groups
    return leanadam.Muon([matrices, vectors | {"rule": "adam"}], **options)


def refusals(runs):
    """By the remedy that each refusal should name."""
    config = runs.make_config
    return [
        ("gradients='keep'", runs.refused_directly(config(2), gradients="offload")),
        ("gradients='keep'", runs.refused_directly(config(3), gradients="release")),
        ("a group with a 'state' of its own", runs.refused_directly(config(2), state_overrides="fp32")),
        ("a group with a 'state' of its own", runs.refused_directly(config(3), state_overrides="fp32")),
        ("gradient_clipping", runs.refused_directly(config(1), max_grad_norm=1.0)),
        ("gradient_clipping", runs.refused_directly(config(2), max_grad_norm=1.0, process_group=dist.group.WORLD)),
        ("gradient_clipping", runs.refused_directly(config(3), clips=True)),
        ("FSDP2", runs.refused_directly(config(3), kind=leanadam.AdamWScale)),
        ("'adam_factored' rule needs whole tensors", runs.refused_directly(config(2), kind=leanadam.AdamWFactored)),
        ("FSDP2", runs.refused_directly(config(2), kind=muon)),
        ("elastic_checkpoint", runs.refused_directly(config(2, True, zero={"elastic_checkpoint": True}))),
    ]


def assert_trained_and_resumed(outcome, tolerance, kind="AdamW8bit", formats=("fp32", "int8")):
    """The error is against torch's AdamW in one process. `memory()` gives the formats."""
    assert (outcome["class"], tuple(outcome["formats"]), outcome["steps"]) == (kind, formats, {3})
    assert outcome["error"] < tolerance
    assert outcome["is_exact"]


def test_zero_steps_what_was_asked_for_or_refuses(tmp_path, request, subtests):
    setups = EVERY_SETUP if request.config.getoption("full") else [(2, True), (3, False)]
    ((ranks, alone),) = on_ranks(1, run_everything, tmp_path, setups, join_group=False)
    first, second = ranks

    for name in first["int8"]:
        with subtests.test(f"8-bit state trains as one process does, and resumes exactly: {name}"):
            for rank in ranks:
                assert_trained_and_resumed(rank["int8"][name], 0.005)
    with subtests.test("fp32 state is torch's AdamW"):
        assert_trained_and_resumed(first["fp32"], 1e-5, "AdamW", ("fp32", "fp32"))
    with subtests.test("a bf16 model"):
        for outcome in first["bf16"]:
            assert_trained_and_resumed(outcome, 0.04)
    with subtests.test("under fp16, a step that overflows on one rank counts on none"):
        for outcome in (*first["fp16"], *second["fp16"]):
            assert_trained_and_resumed(outcome, 0.01)
            assert outcome["skipped"] == 3
    with subtests.test("the Trainer and Lightning log the steps that DeepSpeed skips"):
        assert first["logged skips"] == [1, 1]
    with subtests.test("a universal checkpoint takes converted files, and resumes with 8-bit state on other ranks"):
        assert set(first["codes"]) == {"'exp_avg'"}
        for outcome in alone["universal"]:
            assert (outcome["formats"], outcome["steps"]) == (["fp32", "int8"], {3})
            assert outcome["error"] < 0.005
    with subtests.test("any other checkpoint is refused on other ranks"):
        assert all("ds_to_universal" in message for message in alone["not universal"])
    with subtests.test("an elastic checkpoint of codes is never written"):
        assert "elastic_checkpoint to false" in alone["elastic"]

    for setup in EVERY_SETUP:
        with subtests.test(f"memory() and inspect see a rank's partitions: {setup}"):
            outcome = second["int8"][("directly", *setup)]
            (inspected,) = outcome["inspected"]
            assert outcome["bytes_each"] == pytest.approx(2.04, abs=0.01)
            assert [row["format"] for row in inspected["formats"]] == ["int8", "fp32"]
            assert inspected["steps"] == [2, 2]
            assert sum(inspected["weights_checked"].values()) == pytest.approx(1024 * 2051 / 2, abs=4)

    with subtests.test("rank 0 says once what runs, of all its partitions, and has the monitor's figures"):
        for (line,), lines, health in first["monitored"]:
            assert re.search(r"runs AdamW8bit: state int8, .* for 1,050,1\d\d parameters", line)
            assert (lines, health.monitored_steps, health.weight_noise) == (1, 3, 0)
            assert 0.001 < health.step_error < 0.02
        assert second["monitored"] == [([], 0, None)] * 2

    with subtests.test("no two partitions share random bits"):
        assert len({*first["equal partitions"], *second["equal partitions"]}) == 8
        assert len({*first["interchange"]["streams"], *second["interchange"]["streams"]}) == 4
    with subtests.test("a run of torch's AdamW goes on under ours, and after convert under torch's again"):
        assert first["interchange"]["error"] < 0.005
    with subtests.test("embedding_state takes the embeddings alone"):
        assert first["embedding_state"] == [(1024, "int8", 0.5), (1024, "fp32", 0.5), (1, "fp32", 0.0)]
    with subtests.test("the recipe learns and resumes, with a quarter of the memory"):
        begun, resumed = (dict(re.findall(r"step (\d+) .* ([\d.]+)", text)) for text in first["recipe"])
        assert list(resumed) == ["3"]
        assert float(resumed["3"]) < float(begun["1"]) - 1
        assert "2.08 bytes each" in first["recipe"][1]

    with subtests.test("nothing takes the optimizer's place in silence"):
        assert all('"zero_force_ds_cpu_optimizer": false' in message for message in first["replaced"])
        for message in (*first["block"], *first["Lightning's block"]):
            assert 'Delete the config\'s "optimizer" block' in message
        assert first["not ours"] is torch.optim.AdamW
        assert "optim='adamw_8bit'" in first["built"]
    for remedy, (message, is_unchanged) in alone["refusals"]:
        with subtests.test(f"what can't be right on partitions is refused first: {remedy}"):
            assert remedy in message
            assert is_unchanged
