import argparse
import json
import os
import random
from unittest import mock

import pytest
import torch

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


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_other_objects_are_carried_over_and_never_run(optimizer, tmp_path):
    extras = {"args": argparse.Namespace(lr=[1]), "path": tmp_path, "call": MakesFolder(tmp_path / "ran")}
    torch.save({"optimizer": optimizer.state_dict(), **extras}, tmp_path / "in.pt")
    with pytest.raises(SystemExit, match="can't be read safely"):
        run("inspect", tmp_path / "in.pt")
    assert not (tmp_path / "ran").exists()

    extras["call"] = random.Random(3)
    torch.save({"optimizer": optimizer.state_dict(), **extras}, tmp_path / "in.pt")
    with mock.patch.object(random.Random, "__init__", side_effect=AssertionError):
        run("convert", tmp_path / "in.pt", "--to", "fp8", "-o", tmp_path / "out.pt")
    converted = torch.load(tmp_path / "out.pt", weights_only=False)
    assert (converted["args"], converted["path"]) == (extras["args"], tmp_path)
    assert converted["call"].random() == extras["call"].random()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"version https://git-lfs", "not written by torch.save"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(file, change, cause):
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(SystemExit, match=cause):
        run("inspect", file)


def test_a_newer_version_and_a_models_weights_are_refused(optimizer, tmp_path):
    newer = optimizer.state_dict()
    newer["state"][0]["version"] = 2
    for contents, cause in ((newer, "upgrade leanadam"), ({"weight": torch.ones(1)}, "no optimizer's state")):
        torch.save(contents, tmp_path / "file")
        with pytest.raises(SystemExit, match=cause):
            run("inspect", tmp_path / "file")


def test_any_changed_byte_ends_in_a_report_or_a_refusal(file, request):
    sound, generator, refusals = file.read_bytes(), random.Random(0), []
    for _ in range(5000 if request.config.getoption("full") else 200):
        data = bytearray(sound)
        data[generator.randrange(-2500, 2500)] = generator.randrange(256)  # in the table of contents, or the pickle
        file.write_bytes(data)
        try:
            run("inspect", file)
        except SystemExit as error:
            refusals.append(str(error))
    assert len(refusals) > 50
    assert all(each.startswith("leanadam: ") for each in refusals)
