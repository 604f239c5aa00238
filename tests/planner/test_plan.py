import cProfile
import json
import pstats
import sys

import pytest
import torch
import transformers

import leanadam
import leanadam_hf
import leanadam_lightning
from leanadam.cli import main
from llama_8b import LLAMA_8B
from support.networks import make_network
from support.training import run_python


def planned(capsys, model, *flags):
    main(["plan", str(model), "--gpu", "24GB", "--ram", "64 gb", "--json", *flags])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_llama_3_8b_fits_24_gb_once_its_gradients_leave(tmp_path, capsys, encoding):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **LLAMA_8B}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
    report = planned(capsys, tmp_path)
    best = next(row for row in report["configurations"] if row["fits"])
    assert report["parameters"] == 8_030_261_248
    assert best["options"] == {"state": "int8", "placement": "swap", "gradients": "offload"}
    assert 48e9 < best["optimizer_host_bytes"] < 49.5e9


@pytest.mark.parametrize(
    ("typed", "count"),
    [("8B", 8e9), ("1.5b", 1.5e9), ("125 M", 125e6), ("7e+9", 7e9), (".5B", 5e8), ("70,000,000", 7e7)],
)
def test_a_count_stands_for_a_model_of_that_size(capsys, typed, count):
    assert planned(capsys, typed)["parameters"] == pytest.approx(count, rel=0.005)


def test_more_gpus_share_the_state_and_more_tokens_take_more(capsys):
    one, four, long = (
        planned(capsys, "8B", *flags)["configurations"][1] for flags in ([], ["--gpus", "4"], ["--batch-size", "2"])
    )
    assert four["optimizer_device_bytes"] == pytest.approx(one["optimizer_device_bytes"] / 4, rel=0.01)
    assert long["estimated_activation_bytes"] == 2 * one["estimated_activation_bytes"]
    assert (one["fits"], four["fits"]) == (False, True)


def test_rows_go_by_the_time_that_they_add_and_those_that_cannot_clip_come_last(capsys):
    rows = planned(capsys, "8B")["configurations"]
    cannot_clip = [row["options"].get("gradients") == "release" for row in rows]
    order = list(zip(cannot_clip, [row["estimated_added_seconds"] for row in rows], strict=True))
    assert order == sorted(order)
    assert [row["options"] for row in rows[:3]] == [{"state": "fp32"}, {"state": "int8"}, {"state": "int4"}]
    assert (rows[3]["options"]["placement"], order[3][1]) == ("swap", pytest.approx(16.3 / 22, rel=0.02))
    main(["plan", "8B", "--gpu", "24GB", "--ram", "64GB"])
    assert f"{order[3][1]:+.2f}  state=int8 placement=swap\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("gpu", "ram", "batch", "says"),
    [
        ("80GB", "64GB", 32, "None fits a batch of 32. A batch of {} fits with:\n  PyTorch"),
        ("27GB", "5GB", 4, "A batch of {} fits with state=int4, which can clip"),
        ("30GB", "64GB", 6, "A batch of {} fits with state=int4, which offloads nothing"),
    ],
)
def test_the_largest_smaller_batch_that_helps_is_suggested(capsys, gpu, ram, batch, says):
    def kind_that_fits(size):
        report = planned(capsys, "3B", "--gpu", gpu, "--ram", ram, "--batch-size", str(size))
        row = next((row for row in report["configurations"] if row["fits"]), None)
        kind = row and (row["options"].get("gradients") == "release", row["estimated_added_seconds"] > 0)
        return kind or (True, True, True), report["suggested_batch_size"]

    now, size = kind_that_fits(batch)
    assert kind_that_fits(size)[0] < min(now, kind_that_fits(size + 1)[0], (True,))
    main(["plan", "3B", "--gpu", gpu, "--ram", ram, "--batch-size", str(batch)])
    assert says.format(size) in capsys.readouterr().out


@pytest.mark.parametrize(("gpu", "ram"), [("80GB", "64GB"), ("4GB", "64GB"), ("16GB", "1GB")])
def test_no_batch_is_suggested_where_none_would_help(capsys, gpu, ram):
    assert planned(capsys, "3B", "--gpu", gpu, "--ram", ram, "--batch-size", "4")["suggested_batch_size"] is None


def test_the_work_does_not_grow_with_the_model(capsys):
    def calls_to_plan(count):
        with cProfile.Profile() as profile:
            planned(capsys, count)
        return pstats.Stats(profile).total_calls

    assert calls_to_plan("10T") < 5 * calls_to_plan("10B")


def test_a_sample_of_a_large_model_gives_its_buffers(capsys, monkeypatch):
    sampled = planned(capsys, "70B")["configurations"]
    monkeypatch.setattr("leanadam.planner.estimates._FILLS_BUFFERS", 10**13)
    for row, whole in zip(sampled, planned(capsys, "70B")["configurations"], strict=True):
        for key in ("optimizer_device_bytes", "optimizer_host_bytes"):
            assert row[key] == pytest.approx(whole[key], abs=10**6)


def test_planning_for_a_count_imports_nothing_slow():
    program = "import sys, leanadam.cli; leanadam.cli.main(sys.argv[1:]); print(*sys.modules)"
    words = run_python("-c", program, "plan", "8B", "--gpu", "24GB", "--ram", "64GB").split()
    assert "leanadam.planner" in words
    assert not {"torch._dynamo", "sympy", "triton", "transformers"} & set(words)


def test_frozen_parameters_take_only_their_weights():
    model = make_network()
    model[0].requires_grad_(False)
    report = leanadam.plan(model, 24e9, "64GiB")
    row = report.configurations[0]
    state_bytes = leanadam.AdamW(model.parameters()).memory().state_bytes
    assert row.optimizer_device_bytes + row.optimizer_host_bytes == state_bytes
    assert (row.weight_bytes, row.gradient_bytes) == (4 * report.parameters, 4 * report.trainable_parameters)
    assert "an estimate" in str(report)
    assert "None fits" in str(leanadam.plan(model, "1GB", "1GB"))


def test_lion_is_planned_in_the_formats_that_hold_it(capsys):
    model = make_network()
    rows = leanadam.plan(model, "24GB", "64GB", optimizer="lean_lion").configurations
    assert {row.options["state"] for row in rows} == {"fp32", "int8"}
    for row in rows[:2]:
        state_bytes = leanadam.Lion(model.parameters(), **row.options).memory().state_bytes
        assert row.optimizer_device_bytes + row.optimizer_host_bytes == state_bytes
    row = planned(capsys, "8B", "--optimizer", "lean_lion")["configurations"][1]
    assert 8e9 < row["optimizer_device_bytes"] < 1.04 * 8e9
    assert all("lion" in line.lower() for line in row["lines"].values())


def test_muon_is_planned_with_its_groups_and_its_scratch(capsys):
    model = make_network()
    rows = leanadam.plan(model, "24GB", "64GB", optimizer="lean_muon").configurations
    for row, adam in zip(rows[:2], leanadam.plan(model, "24GB", "64GB").configurations, strict=False):
        report = leanadam.Muon(leanadam.muon_groups(model), **row.options).memory()
        assert row.optimizer_device_bytes + row.optimizer_host_bytes == report.state_bytes
        beside_state = [each.device_bytes - each.optimizer_device_bytes for each in (row, adam)]
        assert beside_state[0] - beside_state[1] == report.scratch_bytes > 0
    rows = planned(capsys, "8B", "--optimizer", "lean_muon", "--gpus", "2")["configurations"]
    assert 4.4e9 < rows[1]["optimizer_device_bytes"] < 4.7e9  # 2 bytes for the embedding and the head, and else 1
    assert all(row["options"].get("gradients") != "release" for row in rows)


@pytest.mark.parametrize("optimizer", ["lean_adamw", "lean_lion", "lean_muon"])
def test_every_line_to_paste_runs(tmp_path, monkeypatch, optimizer):
    monkeypatch.chdir(tmp_path)
    model = make_network()

    def trainer_for(**arguments):
        transformers.Trainer(model, transformers.TrainingArguments(use_cpu=True, **arguments)).create_optimizer()

    names = {"model": model, "self": model, "TrainingArguments": trainer_for}
    names |= {module.__name__: module for module in (leanadam, leanadam_hf, leanadam_lightning)}
    try:
        for row in leanadam.plan(model, "24GB", "64GB", optimizer=optimizer).configurations:
            for framework, line in row.lines().items():
                if framework != "fairseq":
                    exec(line, names)
    finally:
        leanadam_hf.unregister()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("8B --gpu 24", "with its unit"),
        ("8 --gpu 24GB", "125M or 8B"),
        ("11T --gpu 24GB", "1M to 10T"),
        ("1e999 --gpu 24GB", "1M to 10T"),
        ("8x7B --gpu 24GB", "nor a count"),
        (". --gpu 24GB", "config.json"),
        ("8B --gpu 24GB --gpus 0", "gpus"),
        ("8B --gpu 24GB --optimizer lion", "lean_lion"),
    ],
)
def test_refusals(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=cause):
        main(["plan", *arguments.split(), "--ram", "64GB"])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "num_hidden_layers is"),
        ({"model_type": "gpt2", "n_layer": 10**6}, "n_layer is"),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": 10**9}}, "num_hidden_layers is"),
        ({"model_type": "mixtral", "num_local_experts": 10**9}, "num_local_experts is"),
        ({"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 10**12}, "at most 10T"),
    ],
)
def test_an_absurd_config_is_refused(config, cause, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=cause):
        planned(capsys, tmp_path)


def test_info_gives_the_backend_and_the_reason(capsys, monkeypatch):
    monkeypatch.setenv("LEANADAM_ISA", "baseline")
    main(["info"])
    output = capsys.readouterr().out
    assert f"torch {torch.__version__}" in output
    assert "cpu: backend native (baseline), because LEANADAM_ISA asks for it" in output
    monkeypatch.setitem(sys.modules, "leanadam._native", None)
    main(["info"])
    assert "cpu: backend torch, because leanadam's native kernel is not available" in capsys.readouterr().out
