"""The training comparison, at toy size."""

import json
import math
from pydoc_data.topics import topics

import pytest
import torch

from benchmarks.bf16_products import ThroughFp32
from benchmarks.evidence.__main__ import main
from benchmarks.evidence.comparison import Comparison
from benchmarks.evidence.contenders import CONTENDERS, REFERENCE
from benchmarks.evidence.run import SCALES, Job, Run
from benchmarks.evidence.text import read_tokens
from benchmarks.llama import Llama
from support.training import run_python


@pytest.fixture(autouse=True)
def _keep_the_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(topics["assignment"], encoding="utf-8")
    return tmp_path / "text"


def losses_in(folder):
    return {run: result["loss"] for run, result in Comparison.read(folder / "evidence.json").results.items()}


def test_the_models_have_the_sizes_of_their_names():
    counts = [sum(each.numel() for each in Llama(SCALES[name].size).parameters()) for name in ("3M", "124M")]
    assert [round(count / 1e6) for count in counts] == [3, 124]


def test_products_through_fp32_are_those_of_bf16_to_one_rounding():
    a, b, c = torch.randn(3, 2, 32, 32, generator=torch.Generator().manual_seed(0)).bfloat16()

    def products():
        into = torch.empty_like(a)
        torch.baddbmm(a, b, c, beta=2, alpha=3, out=into)
        return into, a @ b, a[0] @ b[0].T, torch.addmm(a[0, 0], b[0], c[0])

    with ThroughFp32():
        actual = products()
    torch.testing.assert_close(actual, products(), rtol=2**-7, atol=2**-4)


def test_every_contender_learns_and_its_state_is_measured(text):
    job = Job(SCALES["toy"], read_tokens([text], 512), "cpu")
    results = {name: job.train(Run(name, 4e-3, 0)) for name in CONTENDERS}
    assert all(each["loss"] < math.log(512) - 0.2 for each in results.values())
    sizes = {name: each["bytes a parameter"] for name, each in results.items()}
    expected = {REFERENCE: 8, "int8": 2.05, "bitsandbytes 8-bit": 2.05, "int4": 1.1, "8-bit Lion": 1.05}
    assert {name: sizes[name] for name in expected} == pytest.approx(expected, abs=0.1)
    assert sizes["factored, embeddings too"] < sizes["factored"] < sizes["int4"] < sizes["8-bit Muon"] < sizes["int8"]
    # The same weights and batches give the same loss before the first update, and another seed doesn't.
    first = {each["training loss by tenth"][0] for each in results.values()}
    assert len(first) == 1
    assert job.train(Run(REFERENCE, 4e-3, 1))["training loss by tenth"][0] not in first


def test_the_end_of_each_file_is_kept_out_of_training(tmp_path):
    for name, letters in {"first": "abc", "second": "def"}.items():
        (tmp_path / name).write_text("\n".join(letters[0] * 36 + letters[1] * 2 + letters[2] * 2))
    parts = [set(part.tolist()) for part in read_tokens([tmp_path / "first", tmp_path / "second"], 256)]
    assert [len(part - set.intersection(*parts)) for part in parts] == [2, 2, 2]
    assert len(set.union(*parts)) == 7


@pytest.mark.parametrize(("best", "diverges_from"), [(1e-3, 1), (4e-3, 1), (1.25e-4, 5e-4)])
def test_the_probes_go_on_until_the_best_rate_has_a_worse_one_on_each_side(tmp_path, best, diverges_from):
    comparison = Comparison(tmp_path / "unused", {})
    while (run := comparison.wanted([REFERENCE, "int8"], 2)[0]).seed is None:
        comparison.results[run] = {"loss": math.inf if run.rate >= diverges_from else abs(math.log(run.rate / best))}
    assert {best / 2, best, best * 2} <= set(comparison.probes("AdamW"))
    assert comparison.wanted([REFERENCE, "int8"], 2) == [
        Run(name, best, seed) for seed in (0, 1) for name in (REFERENCE, "int8")
    ]


def test_an_interrupted_command_goes_on_to_the_same_results_and_refuses_another_setup(tmp_path, text, capsys):
    command = [str(text), "--model", "toy", "--seeds", "2", "--only", "int4", "--out", str(tmp_path)]
    main(command)
    assert "| int4 | 1." in capsys.readouterr().out
    unbroken, saved = losses_in(tmp_path), json.loads((tmp_path / "evidence.json").read_text())
    (tmp_path / "evidence.json").write_text(json.dumps(saved | {"runs": saved["runs"][:-1]}))
    main(command)
    assert capsys.readouterr().out.count(" s  ") == 1
    assert losses_in(tmp_path) == unbroken

    for change, message in ((["--steps", "20"], "differ from these in steps"), (["--seeds", "1"], "at least 2 seeds")):
        with pytest.raises(SystemExit):
            main([*command, *change])
        assert message in capsys.readouterr().err
    text.write_text(topics["assignment"].upper(), encoding="utf-8")
    with pytest.raises(SystemExit):
        main(command)
    assert "tokens' digest" in capsys.readouterr().err
    assert losses_in(tmp_path) == unbroken


@pytest.mark.full
def test_two_workers_give_the_results_of_one(tmp_path, text):
    for workers in (1, 2):
        options = ("--model", "toy", "--seeds", 2, "--workers", workers, "--out", tmp_path / str(workers))
        run_python("-m", "benchmarks.evidence", text, *options)
    assert losses_in(tmp_path / "1") == losses_in(tmp_path / "2")
