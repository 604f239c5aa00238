import dataclasses
import types

import pytest
import torch

import leanadam
from leanadam import cli
from leanadam.formats import FORMATS_BY_ID
from support.fairseq_runs import fairseq, outcome, train
from support.training import assert_same, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

# Each name meets some of the options that change what fairseq does around the optimizer.
SETTINGS = [
    "--update-freq 2 --clip-norm 0.1",
    "--memory-efficient-fp16 --fp16-init-scale 4 --clip-norm 0.1",
    "--amp --lr-scheduler inverse_sqrt --warmup-updates 3 --weight-decay 0.1",
]


def formats(saved):
    return {FORMATS_BY_ID[entry["format"]].name for entry in saved["state"].values()}


@pytest.mark.parametrize(("number", "name"), list(enumerate(leanadam.VARIANTS)))
def test_each_name_trains_and_resumes_exactly(data, tmp_path, number, name):
    flags = f"--optimizer {name} {SETTINGS[(number + 2) % 3]}"
    train(data, tmp_path / "unbroken", flags)
    train(data, tmp_path / "resumed", flags, resume_from=tmp_path / "unbroken")
    halfway, end = outcome(tmp_path / "unbroken", "checkpoint_1_2.pt"), outcome(tmp_path / "unbroken")
    assert_same(outcome(tmp_path / "resumed"), end)
    assert not torch.equal(*(each["model"]["decoder.layers.0.fc1.weight"] for each in (halfway, end)))
    dtype = torch.float16 if "fp16" in flags else torch.float32
    (expected,) = leanadam.VARIANTS[name].config().build([torch.zeros(64, 64, dtype=dtype)]).param_groups
    assert {each.removeprefix("factored_") for each in formats(end)} == {"fp32", expected["state"]}
    assert ("factored_int4" in formats(end)) == (name == "adamw_factored")
    assert end["param_groups"][0]["rule"] == expected["rule"]


def test_flags_reach_the_optimizer(data, tmp_path):
    flags = "--adam-betas (0.8,0.9) --adam-eps 1e-3 --weight-decay 0.25 --fp16-adam-stats --amsgrad --block-size 64"
    train(data, tmp_path, f"--optimizer cpu_adam {flags} --bias-correction False --weights Kahan --rounding-seed 7")
    keys = (
        "lr",
        "betas",
        "eps",
        "weight_decay",
        "state",
        "amsgrad",
        "block_size",
        "bias_correction",
        "weights",
        "seed",
    )
    (group,) = outcome(tmp_path)["param_groups"]
    assert [group[key] for key in keys] == [0.003, (0.8, 0.9), 1e-3, 0.25, "fp16", True, 64, False, "kahan", 7]


def test_muon_groups_fp32_masters_by_the_model_and_takes_adams_flags(data, tmp_path):
    flags = "--adam-betas (0.8,0.9) --adam-eps 1e-3 --ns-coefficients (3,-4,2) --nesterov False --eps 1e-5"
    train(data, tmp_path, f"--optimizer lean_muon --fp16 --fp16-no-flatten-grads --fp16-init-scale 4 {flags}")
    muon, adam = outcome(tmp_path)["param_groups"]
    assert len(muon["params"]) == 3 * 4 + 2 * 2  # of attention, and of the feed-forward layers
    keys = ("adjust_lr_fn", "ns_coefficients", "nesterov", "eps")
    assert [muon[key] for key in keys] == ["match_rms_adamw", (3, -4, 2), False, 1e-5]
    assert (adam["rule"], adam["betas"], adam["eps"]) == ("adam", (0.8, 0.9), 1e-3)


@pytest.mark.parametrize("precision", ["", "--fp16 --fp16-init-scale 4 --fp16-no-flatten-grads"])
def test_state_overrides_go_by_name(data, tmp_path, precision):
    flags = "--optimizer adamw_8bit --state-overrides encoder.*.fc1:int4,decoder.*.fc[12]:bf16"
    train(data, tmp_path, f"{flags} {precision}")
    found = [FORMATS_BY_ID[entry["format"]].name for entry in outcome(tmp_path)["state"].values()]
    assert [name for name in found if name not in ("fp32", "int8")] == ["int4", "bf16", "bf16"]


def test_no_flag_is_one_of_fairseqs_own():
    from fairseq import models, optim, options, registry, tasks

    others = [*tasks.TASK_DATACLASS_REGISTRY.values(), *models.MODEL_DATACLASS_REGISTRY.values()]
    others += [
        each
        for key, table in registry.REGISTRIES.items()
        if key != "optimizer"
        for each in table["dataclass_registry"].values()
    ]
    taken = {field.name for each in others for field in dataclasses.fields(each)}
    taken |= {action.dest for action in options.get_training_parser()._actions}
    for name in leanadam.VARIANTS:
        assert {field.name for field in dataclasses.fields(optim.OPTIMIZER_DATACLASS_REGISTRY[name])} & taken == {
            "_name",
            "lr",
        }


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        ("--optimizer cpu_adam --adam-betas (0.9,__import__('os').getpid())", ValueError, "not a number"),
        ("--optimizer lean_adamw --state int9", ValueError, "Did you mean 'int8'"),
        ("--optimizer adamw_factored --fp16", RuntimeError, "--fp16-no-flatten-grads"),
        ("--optimizer adamw_scale --fp16", RuntimeError, "--fp16-no-flatten-grads"),
        ("--optimizer muon_8bit --fp16", ValueError, "whole matrices.*--fp16-no-flatten-grads"),
    ],
)
def test_refusals(data, tmp_path, monkeypatch, flags, error, message):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    with pytest.raises(error, match=message):
        train(data, tmp_path, flags)


@pytest.mark.parametrize(
    ("flags", "entries"), [("--fp16 --encoder-ffn-embed-dim 4096", 1), ("--fp16 --fp16-no-flatten-grads", 50)]
)
def test_fp16_with_fp32_masters(data, tmp_path, monkeypatch, flags, entries):
    """fairseq saves no masters, so under any optimizer a resumed run is only close to an unbroken one."""
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)  # the index of the CPU
    flags += " --optimizer adamw_8bit --fp16-init-scale 4 --batch-size 2"
    train(data, tmp_path / "unbroken", flags)
    train(data, tmp_path / "resumed", flags, resume_from=tmp_path / "unbroken")
    resumed, unbroken = outcome(tmp_path / "resumed"), outcome(tmp_path / "unbroken")
    assert (len(resumed["state"]) == 1) == (entries == 1)
    assert "int8" in formats(resumed)
    assert {entry["step"].item() for entry in resumed["state"].values()} == {4}
    assert relative_error(*(each["model"]["decoder.layers.0.fc1.weight"] for each in (resumed, unbroken))) < 0.01


def stand_in_for_deepspeed(monkeypatch):
    """Lets fairseq's own `cpu_adam` start, so that its code scales and saves the state."""
    from fairseq import optim
    from fairseq.optim import cpu_adam

    def adam_update(_, step, lr, beta1, beta2, eps, decay, correct, weights, grad, exp_avg, exp_avg_sq):
        exp_avg.lerp_(grad, 1 - beta1)
        exp_avg_sq.lerp_(grad.square(), 1 - beta2)
        weights -= lr * exp_avg / (1 - beta1**step) / ((exp_avg_sq / (1 - beta2**step)).sqrt() + eps)

    operator = types.SimpleNamespace(create_adam=lambda *_: None, adam_update=adam_update)
    monkeypatch.setattr(cpu_adam, "has_deepspeed", True)
    monkeypatch.setattr(cpu_adam, "_get_cpu_adam", lambda: operator)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setitem(optim.OPTIMIZER_REGISTRY, "cpu_adam", cpu_adam.FairseqCPUAdam)
    monkeypatch.setattr(
        cpu_adam.FairseqCPUAdam, "optimizer_config", property(lambda self: {"lr": 0.003, "use_fp16_stats": True})
    )
    monkeypatch.setattr(cpu_adam.FairseqCPUAdam, "add_args", classmethod(lambda cls, parser: None))


@pytest.mark.parametrize(
    ("saver", "resumer"), [("adam", "adamw_8bit"), ("cpu_adam", "cpu_adam"), ("adamw_fp8", "adamw_swap")]
)
def test_a_run_goes_on_under_another_adam(data, tmp_path, monkeypatch, saver, resumer):
    with monkeypatch.context() as patches:
        if saver == "cpu_adam":
            stand_in_for_deepspeed(patches)
        train(data, tmp_path / "unbroken", f"--optimizer {saver}")
    train(data, tmp_path / "resumed", f"--optimizer {resumer}", resume_from=tmp_path / "unbroken")
    start, resumed, unbroken = (
        outcome(*place)["model"]["decoder.layers.0.fc1.weight"]
        for place in ([tmp_path / "unbroken", "checkpoint_1_2.pt"], [tmp_path / "resumed"], [tmp_path / "unbroken"])
    )
    assert ("exp_avg_scale" in outcome(tmp_path / "unbroken")["state"][0]) == (saver == "cpu_adam")
    assert relative_error(resumed - start, unbroken - start) < 0.05


def test_decoupled_decay_stays_decoupled_under_a_name_that_means_l2(data, tmp_path):
    train(data, tmp_path / "stock", "--optimizer adam --weight-decay 0.1")
    train(data, tmp_path / "adamw", "--optimizer adamw_8bit --weight-decay 0.1", resume_from=tmp_path / "stock")
    with pytest.warns(RuntimeWarning, match="decoupled, and stays so"):
        train(data, tmp_path / "adam", "--optimizer adam_8bit --weight-decay 0.1", resume_from=tmp_path / "stock")
    assert_same(outcome(tmp_path / "adam"), outcome(tmp_path / "adamw"))


def test_a_converted_checkpoint_goes_back_to_stock_adam(data, tmp_path):
    train(data, tmp_path / "ours", "--optimizer adamw_8bit")
    (tmp_path / "converted").mkdir()
    name = "checkpoint_1_2.pt"
    cli.main(["convert", str(tmp_path / "ours" / name), "--to", "torch", "-o", str(tmp_path / "converted" / name)])
    train(data, tmp_path / "stock", "--optimizer adam", resume_from=tmp_path / "converted")
    start, stock, ours = (
        outcome(*place)["model"]["decoder.layers.0.fc1.weight"]
        for place in ([tmp_path / "ours", name], [tmp_path / "stock"], [tmp_path / "ours"])
    )
    assert relative_error(stock - start, ours - start) < 0.05


def test_a_run_of_another_kind_of_optimizer_is_still_refused(data, tmp_path):
    train(data, tmp_path / "first", "--optimizer sgd")
    with pytest.raises(AssertionError, match="--reset-optimizer"):
        train(data, tmp_path / "second", "--optimizer adamw_8bit", resume_from=tmp_path / "first")


def test_a_checkpoint_with_bleu_counts_validates_and_generates(data, tmp_path, capsys, monkeypatch):
    from support import fairseq_runs

    monkeypatch.setattr(
        fairseq_runs, "MODEL", fairseq_runs.MODEL.replace("--disable-validation", "--max-valid-steps 1")
    )
    train(data, tmp_path, '--optimizer adamw_4bit --eval-bleu --eval-bleu-args {"beam":1,"max_len_b":4}')
    model = ("--path", tmp_path / "checkpoint_last.pt", "--cpu", "--num-workers", 0, "--batch-size", 100)
    fairseq("validate", data, "--task", "translation", *model, "--model-overrides", "{'eval_bleu': False}")
    fairseq("generate", data, *model, "--beam", 1, "--max-len-b", 4, "--quiet")
    assert "BLEU4" in capsys.readouterr().out
