import contextlib
import io
import re

import pytest
import torch

import fairseq_translation
import fsdp2
import leanadam_hf
import lightning_lm
import llama_8b
import plain_loop
from support import fairseq_runs
from support.ranks import on_ranks
from support.training import ROOT, assert_same, run_python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def test_the_plain_loop_learns_and_resumes_exactly(tmp_path, capsys):
    for name, steps in (("unbroken", 6), ("resumed", 3), ("resumed", 6)):
        plain_loop.main(["--steps", str(steps), "--checkpoint", str(tmp_path / name)])
    first, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out)[:2])
    assert last < first - 1
    assert_same(torch.load(tmp_path / "resumed"), torch.load(tmp_path / "unbroken"))


def fsdp2_losses(folder, steps, *more):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        fsdp2.main(["--checkpoint", str(folder), "--steps", str(steps), *more])
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) .* ([\d.]+)", output.getvalue())}


@pytest.mark.full
def test_fsdp2_trains_on_two_ranks_and_resumes_replicated_on_three(tmp_path):
    runs = (2, fsdp2_losses, tmp_path, 6), (3, fsdp2_losses, tmp_path, 8, "--replicate")
    first, second = (on_ranks(*run, join_group=False)[0] for run in runs)
    assert list(second) == [7, 8]
    assert second[7] < first[1] - 1


def test_the_lightning_model_learns(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lightning_lm.main(["--steps", "8"])
    assert float(re.search(r"Loss after 8 steps: ([\d.]+)", capsys.readouterr().out)[1]) < 4.5  # from 5.7


def test_the_scaled_down_llama_learns_with_its_gradients_offloaded(capsys, tmp_path):
    try:
        llama_8b.main(["--small", "--steps", "4", "--output", str(tmp_path)])
    finally:
        leanadam_hf.unregister()
    output = capsys.readouterr().out
    losses, norms = (
        [float(each) for each in re.findall(rf"'{key}': '?([\d.]+)", output)] for key in ("loss", "grad_norm")
    )
    assert losses[-1] < losses[0] - 0.5
    assert min(norms) > 0.5
    assert "sums of gradients" in output
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.full
def test_t5_learns_in_bf16_with_no_hub(tmp_path):
    output = run_python(ROOT / "recipes/t5_bf16.py", "--steps", 6, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    before, after = map(float, re.search(r"loss: ([\d.]+) before, ([\d.]+) after", output).groups())
    assert after < before - 0.02
    assert "bf16 state, kahan weights" in output


def test_translation_goes_from_text_to_bleu(capsys, monkeypatch):
    monkeypatch.setattr(fairseq_translation, "fairseq", fairseq_runs.fairseq)  # in this process, to save three starts
    fairseq_translation.main(["--steps", "60", "--max-tokens", "256", "--lr", "2e-3"])
    assert float(re.search(r"BLEU4 = ([\d.]+)", capsys.readouterr().out)[1]) > 5


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("a\nb\n", "x\ny"),
        ("\ufeffa\r\n\r\nb\r\n\r\n", "x\ny\n"),
        ("a\nlost\nb\n", "x\n\ny\n"),
        ("\na\nb", "lost\nx\ny"),
    ],
)
def test_parallel_text_stays_aligned(tmp_path, source, target):
    for name, text in (("source", source), ("target", target)):
        (tmp_path / name).write_bytes(text.encode())
    assert fairseq_translation.read_pairs(tmp_path / "source", tmp_path / "target") == [("a", "x"), ("b", "y")]


def test_parallel_text_of_two_lengths_is_refused(tmp_path):
    (tmp_path / "source").write_text("a\nb\n")
    (tmp_path / "target").write_text("x\n")
    with pytest.raises(SystemExit, match="has 2 sentences"):
        fairseq_translation.read_pairs(tmp_path / "source", tmp_path / "target")
