"""The ways in, each through a new interpreter."""

import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

import leanadam_fairseq
from leanadam_fairseq import command
from support.fairseq_runs import outcome, training_arguments
from support.training import run_python

BIN = Path(sys.executable).parent

CONFIG = """\
# @package _global_
common: {bf16: true, memory_efficient_bf16: true, cpu: true}

task: {_name: translation, data: "%s"}
model: {_name: transformer, encoder: {layers: 1, embed_dim: 64}, decoder: {layers: 1, embed_dim: 64}}
lr_scheduler: {_name: fixed}
criterion: {_name: cross_entropy}
dataset: {batch_size: 4, num_workers: 0, disable_validation: true}
optimization: {max_update: 2, lr: [0.003]}
optimizer:
  _name: cpu_adam
  adam_betas: [0.8, 0.9]
  buffer_bytes: 64 MiB
  bias_correction: false
"""


@pytest.mark.full
def test_hydra_with_bf16_and_a_config_saved_on_windows(data, tmp_path):
    (tmp_path / "run.yaml").write_bytes((CONFIG % data).replace("\n", "\r\n").encode("utf-8-sig"))
    overrides = ["+optimizer.state=int8", f"hydra.run.dir={tmp_path}", f"checkpoint.save_dir={tmp_path}"]
    run_python(BIN / "leanadam-fairseq", "hydra-train", "--config-dir", tmp_path, "--config-name", "run", *overrides)
    saved = outcome(tmp_path)
    (group,) = saved["param_groups"]
    assert (group["state"], group["betas"], group["bias_correction"]) == ("int8", (0.8, 0.9), False)
    assert all("remainder" in entry for entry in saved["state"].values())  # which only bf16 weights have


def test_enable_makes_the_stock_command_work_until_disable(data, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "_outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")

    def python(*arguments):
        command = [tmp_path / "env/bin/python", *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        ).stdout

    loaded = "import sys; print([name for name in ('leanadam_fairseq', 'torch') if name in sys.modules])"
    assert python("-c", loaded) == "[]\n"
    python(BIN / "leanadam-fairseq", "enable")
    assert python("-c", loaded) == "['leanadam_fairseq']\n"
    log = python(BIN / "fairseq-train", *training_arguments(data, tmp_path, "--optimizer cpu_adam --fp16-adam-stats"))
    assert log.count("leanadam runs CPUAdam: state fp16") == 1
    python(BIN / "leanadam-fairseq", "disable")
    assert python("-c", loaded) == "[]\n"


def test_user_dir_where_fairseq_imports_by_itself(data, tmp_path):
    """As it does on Python 3.10. Here dataclasses are given a hash, to stand in for that."""
    script = (
        "import dataclasses as d; stock = d._process_class\n"
        "def lenient(*a):\n  c = stock(*a); c.__hash__ = c.__hash__ or object.__hash__; return c\n"
        "d._process_class = lenient\n"
        "from fairseq_cli.train import cli_main; cli_main()"
    )
    flags = f"--user-dir {Path(leanadam_fairseq.__file__).parent} --optimizer adamw_8bit"
    assert "state int8" in run_python("-c", script, *training_arguments(data, tmp_path, flags))


@pytest.mark.full
def test_spawned_workers_have_the_optimizers(data, tmp_path):
    """fairseq spawns a worker for each GPU, so a plug-in pretends that there is one, in the parent alone."""
    (tmp_path / "plug_in").mkdir()
    (tmp_path / "plug_in/__init__.py").write_text(
        "import dataclasses, multiprocessing, torch\n"
        "from fairseq.dataclass import FairseqDataclass\n"
        "if not multiprocessing.parent_process():\n  torch.cuda.device_count = lambda: 1\n"
        "@dataclasses.dataclass\nclass Inner(FairseqDataclass):\n  size: int = 1\n"
        "@dataclasses.dataclass\nclass Outer(FairseqDataclass):\n  inner: Inner = Inner()\n"
    )
    flags = (
        f"--user-dir {tmp_path}/plug_in --distributed-init-method file://{tmp_path}/store --distributed-backend gloo"
    )
    arguments = training_arguments(data, tmp_path, f"{flags} --optimizer adamw_4bit")
    run_python("-m", "leanadam_fairseq", "train", *arguments, GLOO_SOCKET_IFNAME="lo")
    assert outcome(tmp_path)["state"][0]["step"] == torch.tensor(4)


def test_without_fairseq_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["leanadam-fairseq", "train"])
    monkeypatch.setitem(sys.modules, "fairseq", None)
    with pytest.raises(SystemExit, match="--no-deps fairseq"):
        command.main()
