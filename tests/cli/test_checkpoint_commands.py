import collections
import json
import multiprocessing
import os
import random
import re
import signal
from unittest import mock

import numpy
import omegaconf
import pytest
import safetensors.torch
import torch
import torch.utils.serialization

import leanadam
from leanadam.cli import main
from leanadam.formats import FORMATS
from support.training import assert_same, make_params, params_of, run_python, train


def run(*arguments):
    main(list(map(str, arguments)))


@pytest.fixture
def optimizer():
    return train(leanadam.AdamW8bit(make_params(torch.bfloat16), weights="kahan", amsgrad=True, seed=5), 3)


@pytest.fixture
def file(optimizer, tmp_path):
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    return tmp_path / "optimizer.pt"


def test_inspect_tells_format_step_and_size(file, optimizer, capsys):
    assert "step 3" in run_python("-m", "leanadam", "inspect", file.parent)
    run("inspect", file, "--json")
    (report,) = json.loads(capsys.readouterr().out)
    assert [(row["format"], row["weights"], row["tensors"]) for row in report["formats"]] == [
        ("int8", "kahan", 2),
        ("fp32", "kahan", 1),
    ]
    assert sum(row["bytes"] for row in report["formats"]) == optimizer.memory().state_bytes
    assert report["non_finite"] == {}


def test_lions_state_is_inspected_and_converted(tmp_path, capsys):
    lion = train(leanadam.Lion8bit(make_params()), 3)
    torch.save(lion.state_dict(), file := tmp_path / "optimizer.pt")
    run("inspect", file)
    assert "int8 state: 2 tensors" in capsys.readouterr().out
    for target in ("fp32", "torch"):
        run("convert", file, "--to", target, "-o", tmp_path / target)
        (resumed := leanadam.Lion(params_of(lion))).load_state_dict(converted := torch.load(tmp_path / target))
        assert "amsgrad" not in converted["param_groups"][0]
        assert_same(*(list(map(each.moments, params_of(lion))) for each in (resumed, lion)))
    with pytest.raises(SystemExit, match="'int4' can't hold the 'lion' rule"):
        run("convert", file, "--to", "int4", "-o", tmp_path / "int4")


def test_inspect_counts_what_is_not_finite(tmp_path, capsys):
    checkpoint = train(torch.optim.AdamW(torch.nn.Linear(4, 4).named_parameters()), 1).state_dict()
    checkpoint["state"][1]["exp_avg"][:2] = torch.tensor([torch.nan, torch.inf])
    torch.save(checkpoint, tmp_path / "file")
    run("inspect", tmp_path / "file")
    assert "non-finite values: 2 in bias" in capsys.readouterr().out


@pytest.mark.parametrize("state", FORMATS)
def test_convert_gives_what_loading_would(file, optimizer, state):
    run("convert", file, "--to", f" {state.upper()}", "-o", file.with_name("out.pt"))
    expected = leanadam.AdamW(params_of(optimizer), state=state)
    expected.load_state_dict(optimizer.state_dict())
    assert_same(torch.load(file.with_name("out.pt")), expected.state_dict())
    assert sorted(os.listdir(file.parent)) == ["optimizer.pt", "out.pt"]


def test_any_file_name_will_do(optimizer, tmp_path):
    torch.save(optimizer.state_dict(), path := tmp_path / "模型 é (copy 2).PT")
    run("convert", path, "--to", "int8", "-o", tmp_path / "[新] *.pt")
    assert_same(torch.load(tmp_path / "[新] *.pt")["state"], optimizer.state_dict()["state"])


def test_convert_to_torch(file, optimizer, capsys):
    run("convert", file, "--to", "torch", "-o", file.with_name("out.pt"))
    assert_same(torch.load(file.with_name("out.pt")), optimizer.torch_state_dict())
    assert "extra bits" in capsys.readouterr().out


def test_another_kind_of_optimizer_beside_an_adam_is_carried_over(optimizer, tmp_path):
    other = train(torch.optim.SGD(make_params(), momentum=0.9), 1).state_dict()
    torch.save({"optimizer_states": [other, optimizer.state_dict()]}, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", "--to", "int4", "-o", tmp_path / "out.pt")
    same, converted = torch.load(tmp_path / "out.pt")["optimizer_states"]
    assert_same(same, other)
    assert "moments_int4" in converted["state"][0]


class Bundle(dict):
    pass


@pytest.mark.parametrize("kind", [Bundle, lambda items: collections.defaultdict(dict, items)])
def test_an_optimizer_in_other_kinds_of_dict_with_hydras_betas_is_converted(kind, tmp_path):
    saved = train(torch.optim.AdamW(make_params()), 1).state_dict()
    saved["param_groups"][0] |= {"betas": omegaconf.ListConfig([0.8, 0.9]), "lr": numpy.float64(0.5)}
    saved["state"] = kind({key: kind(entry) for key, entry in saved["state"].items()})
    torch.save(kind({"optimizer": kind(saved)}), tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", "--to", "int4", "-o", tmp_path / "out.pt")
    converted = torch.load(tmp_path / "out.pt", weights_only=False)
    assert type(converted) is type(kind({}))
    assert "moments_int4" in converted["optimizer"]["state"][0]
    assert [converted["optimizer"]["param_groups"][0][key] for key in ("betas", "lr")] == [[0.8, 0.9], 0.5]


def test_state_that_needs_its_own_code_is_not_called_damaged(tmp_path):
    saved = train(torch.optim.AdamW(make_params()), 1).state_dict()
    saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].numpy()
    torch.save(saved, tmp_path / "file")
    with pytest.raises(SystemExit, match=r"parameter 0: its state holds an object from numpy.*without running"):
        run("inspect", tmp_path / "file")


def test_nothing_is_overwritten_or_left_half_written(file):
    contents, other = file.read_bytes(), file.with_name("other.pt")
    other.write_text("precious")
    file.with_name("link.pt").symlink_to(file)
    for flags, cause in ((["-o", file.with_name("link.pt"), "--force"], "is the input"), (["-o", other], "exists")):
        with pytest.raises(SystemExit, match=cause):
            run("convert", file, "--to", "int4", *flags)
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left")), pytest.raises(SystemExit, match="No space"):
        run("convert", file, "--to", "int4", "-o", other, "--force")
    assert (file.read_bytes(), other.read_text(), len(os.listdir(file.parent))) == (contents, "precious", 3)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
@pytest.mark.parametrize("name", ["out.pt", "out/"])
def test_a_terminated_convert_leaves_nothing_behind(file, tmp_path_factory, ending, name):
    folder = tmp_path_factory.mktemp("output")
    arguments = ("convert", file.parent, "--to", "int4", "-o", f"{folder}/{name}")

    def convert_until_the_signal():
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with mock.patch("os.fsync", side_effect=lambda descriptor: signal.raise_signal(ending)):
            run(*arguments)

    child = multiprocessing.get_context("fork").Process(target=convert_until_the_signal, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == (130 if ending == signal.SIGINT else -ending)
    assert len(os.listdir(folder)) == (ending == signal.SIGKILL)  # which no program can answer: the next run clears up
    run(*arguments)
    assert os.listdir(folder) == [name.rstrip("/")]


def test_damage_to_a_tensor_is_refused_and_never_given_new_checksums(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    for command in (["inspect", file], ["convert", file, "--to", "int8", "-o", file.with_name("out.pt")]):
        with pytest.raises(SystemExit, match=r"damaged.*Bad CRC"):
            run(*command)
    assert os.listdir(file.parent) == [file.name]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_file_without_checksums_is_read_and_said_to_have_none(optimizer, tmp_path, capsys, is_legacy):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(optimizer.state_dict(), tmp_path / "in.pt", _use_new_zipfile_serialization=not is_legacy)
    run("inspect", tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", "--to", "int8", "-o", tmp_path / "out.pt")
    assert capsys.readouterr().out.count("without checksums") == 2
    assert_same(torch.load(tmp_path / "out.pt")["state"], optimizer.state_dict()["state"])


def diverged_run(state):
    model = torch.nn.Linear(64, 64, bias=False)
    optimizer = train(leanadam.AdamW(model.parameters(), state=state), 1)
    model.weight.grad.fill_(torch.nan)
    optimizer.step()
    return model.state_dict(), optimizer.state_dict()


@pytest.mark.parametrize("state", FORMATS)
def test_inspect_never_calls_a_diverged_run_finite(state, tmp_path, capsys):
    weights, saved = diverged_run(state)
    torch.save(saved, tmp_path / "alone.pt")
    run("inspect", tmp_path / "alone.pt")
    text = capsys.readouterr().out
    assert "values: 8,192 in parameter 0" in text or ("values: unknown" in text and "those of 4,096 param" in text)

    torch.save({"net": weights, "optimizer": saved, "callbacks": {"best": torch.tensor(torch.inf)}}, tmp_path / "all")
    run("inspect", tmp_path / "all", "--json")
    (report,) = json.loads(capsys.readouterr().out)
    assert report["non_finite"]["weight of ['net']"] == 4096
    assert report["weights_checked"] == {"['net']": 4096}


@pytest.mark.parametrize("name", ["model-00001-of-00002.safetensors", "adapter_model.safetensors", "pytorch_model.bin"])
def test_inspect_checks_the_weights_beside_the_optimizer(name, tmp_path, capsys):
    def inspected():
        run("inspect", tmp_path)
        return capsys.readouterr().out

    weights, saved = diverged_run("int8")
    save = torch.save if name.endswith(".bin") else safetensors.torch.save_file
    torch.save(saved, tmp_path / "optimizer.pt")
    save(weights, tmp_path / name)
    assert f"non-finite values: 4,096 in weight of {name}" in inspected()
    save({"weight": torch.ones(64, 64)}, tmp_path / name)
    assert inspected().endswith("non-finite values: none\n")
    os.truncate(tmp_path / name, 5000)
    assert re.search(f"can't check {name}. It is cut short.*\n.*values: unknown", inspected())


def test_a_newer_version_and_a_models_weights_are_refused(optimizer, tmp_path):
    newer = optimizer.state_dict()
    newer["state"][0]["version"] = 2
    for contents, cause in ((newer, "upgrade leanadam"), ({"weight": torch.ones(1)}, "no optimizer's state")):
        torch.save(contents, tmp_path / "file")
        with pytest.raises(SystemExit, match=cause):
            run("inspect", tmp_path / "file")


def test_a_whole_pickled_optimizer_is_refused_with_the_cause(tmp_path):
    torch.save(torch.optim.AdamW(make_params()), tmp_path / "file")
    with pytest.raises(SystemExit, match=r"whole pickled torch\.optim\.adamw\.AdamW.*state_dict"):
        run("inspect", tmp_path / "file")


@pytest.mark.parametrize("is_legacy", [False, True])
def test_without_checksums_any_changed_byte_ends_in_a_report_or_a_refusal(optimizer, file, request, is_legacy):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(optimizer.state_dict(), file, _use_new_zipfile_serialization=not is_legacy)
    sound, generator, refusals = file.read_bytes(), random.Random(0), []
    for _ in range(5000 if request.config.getoption("full") else 100):
        data = bytearray(sound)
        data[generator.randrange(-2500, 2500)] = generator.randrange(256)  # in the table of contents, or the pickle
        file.write_bytes(data)
        try:
            run("inspect", file)
        except SystemExit as error:
            refusals.append(str(error))
    assert len(refusals) > 20
    assert all(each.startswith("leanadam: ") for each in refusals)
