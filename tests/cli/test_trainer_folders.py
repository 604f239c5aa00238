import json
import os
import shutil

import pytest
import torch

import leanadam_hf
from leanadam.cli import main
from support.hf_runs import make_trainer
from support.training import assert_same


@pytest.fixture(scope="module")
def output_folder(tmp_path_factory):
    """With checkpoint-9 and checkpoint-10, of which the later sorts first as text."""
    folder = tmp_path_factory.mktemp("run")
    leanadam_hf.register()
    try:
        make_trainer(folder, optim="adamw_8bit", max_steps=10, save_steps=9).train()
        yield folder
    finally:
        leanadam_hf.unregister()


def resumed(folder, checkpoint, optim):
    trainer = make_trainer(folder, optim=optim, max_steps=12, save_strategy="no")
    trainer.train(resume_from_checkpoint=checkpoint)
    assert {int(entry["step"]) for entry in trainer.optimizer.state_dict()["state"].values()} == {12}
    return trainer.model.state_dict()


def test_inspect_takes_the_latest_checkpoint_and_its_weights(output_folder, capsys):
    main(["inspect", str(output_folder), "--json"])
    (report,) = json.loads(capsys.readouterr().out)
    assert report["steps"] == [10, 10]
    assert report["weights_checked"] == {"model.safetensors": sum(row["elements"] for row in report["formats"])}


def test_the_trainer_resumes_from_a_converted_output_folder(output_folder, tmp_path):
    main(["convert", str(output_folder), "--to", "int4", "-o", f"{tmp_path}/small/"])
    assert os.listdir(tmp_path / "small") == ["checkpoint-10"]
    assert "moments_int4" in torch.load(tmp_path / "small/checkpoint-10/optimizer.pt")["state"][0]
    assert_same(resumed(tmp_path / "small", True, "adamw_4bit"), resumed(output_folder, True, "adamw_4bit"))


def test_the_stock_optimizer_resumes_from_a_converted_checkpoint(output_folder, tmp_path):
    checkpoint = output_folder / "checkpoint-9"
    main(["convert", str(checkpoint), "--to", "torch", "-o", f"{tmp_path}/stock/"])
    assert sorted(os.listdir(tmp_path / "stock")) == sorted(os.listdir(checkpoint))
    expected = resumed(tmp_path, str(checkpoint), "lean_adamw")
    torch.testing.assert_close(resumed(tmp_path, str(tmp_path / "stock"), "adamw_torch"), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("given", "output", "cause"),
    [
        ("", "checkpoint-9", "never written over"),
        ("checkpoint-9", "checkpoint-9/new/", "is inside"),
        ("checkpoint-9/optimizer.pt", "new/", "two files or two folders"),
        ("", "missing/new/", "no folder"),
    ],
)
def test_a_folder_is_only_written_where_it_harms_nothing(output_folder, given, output, cause):
    before = sorted(output_folder.rglob("*"))
    with pytest.raises(SystemExit, match=cause):
        main(["convert", f"{output_folder}/{given}", "--to", "int4", "--force", "-o", f"{output_folder}/{output}"])
    assert sorted(output_folder.rglob("*")) == before


def test_a_latest_checkpoint_without_an_optimizer_is_not_passed_over(output_folder, tmp_path):
    shutil.copytree(output_folder, tmp_path / "run")
    (tmp_path / "run/checkpoint-10/optimizer.pt").unlink()
    with pytest.raises(SystemExit, match=r"checkpoint-10 has no optimizer\.pt"):
        main(["inspect", str(tmp_path / "run")])
