"""The Trainer's names for other libraries' optimizers. test_trainer.py runs these on transformers 4 too."""

import pickle
import sys

import pytest
import torch
import transformers.trainer  # before any test hides torchao, which transformers 4 imports if it is installed

import leanadam
import leanadam_hf
from leanadam_run import environment
from support.hf_runs import make_arguments, make_trainer
from support.training import assert_same, relative_error, snapshot

NAMES = {
    "adamw_8bit": ("adam", "int8", "fp32", "device"),
    "adamw_bnb_8bit": ("adam", "int8", "fp32", "device"),
    "paged_adamw_8bit": ("adam", "int8", "fp32", "auto"),
    "paged_adamw_32bit": ("adam", "fp32", "fp32", "auto"),
    "lion_8bit": ("lion", "int8", "fp32", "device"),
    "lion_32bit": ("lion", "fp32", "fp32", "device"),
    "paged_lion_8bit": ("lion", "int8", "fp32", "auto"),
    "paged_lion_32bit": ("lion", "fp32", "fp32", "auto"),
    "adamw_torch_8bit": ("adam", "int8", "int8", "device"),
    "adamw_torch_4bit": ("adam", "int4", "int4", "device"),
}
"""The rule, the state of a matrix and of an embedding, and the placement."""


@pytest.fixture(autouse=True)
def unregistered_afterwards():
    yield
    leanadam_hf.unregister()


def matrix_and_embedding(optimizer):
    formats = {tensor.shape: tensor.format for tensor in optimizer.memory().tensors}
    return formats[64, 192], formats[128, 64]


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("leanadam")]


@pytest.mark.parametrize("name", NAMES)
def test_each_name_is_ours_with_neither_library_installed(tmp_path, monkeypatch, caplog, name):
    for library in ("bitsandbytes", "bitsandbytes.optim", "torchao.optim"):
        monkeypatch.setitem(sys.modules, library, None)
    leanadam_hf.register()
    leanadam_hf.register(take_over=True)
    leanadam_hf.register()
    trainer = make_trainer(tmp_path, optim=name, max_steps=1, save_strategy="no", adam_beta2=0.9, weight_decay=0.25)
    trainer.train()
    optimizer = trainer.optimizer.optimizer
    assert (optimizer.param_groups[0]["rule"], *matrix_and_embedding(optimizer)) == NAMES[name][:3]
    assert [(group["betas"], group["weight_decay"]) for group in optimizer.param_groups] == [
        ((0.9, 0.9), decay) for decay in (0.25, 0)
    ]
    (line,) = said(caplog)
    assert f"placement {NAMES[name][3]}" in line


@pytest.mark.parametrize(
    "name", ["paged_adamw_8bit", pytest.param("lion_32bit", marks=pytest.mark.full), "adamw_torch_8bit"]
)
def test_without_take_over_we_say_that_theirs_runs_and_with_it_their_run_goes_on(tmp_path, caplog, name):
    def run(folder, checkpoint=None):
        trainer = make_trainer(tmp_path / folder, optim=name, learning_rate=0.01, weight_decay=0.1, max_steps=5)
        trainer.train(resume_from_checkpoint=checkpoint and str(tmp_path / checkpoint))
        return trainer

    leanadam_hf.register()
    with torch.compiler.set_stance("force_eager"):
        theirs = run("a")
    assert not isinstance(theirs.optimizer.optimizer, leanadam.Optimizer)
    (line,) = said(caplog)
    assert f"optim='{name}' trains with {type(theirs.optimizer.optimizer).__module__.split('.')[0]}, and not" in line
    leanadam_hf.register(take_over=True)
    ours = run("b", "a/checkpoint-3")
    assert isinstance(ours.optimizer.optimizer, leanadam.Optimizer)
    start = type(ours.model).from_pretrained(tmp_path / "a/checkpoint-3").lm_head.weight
    assert relative_error(ours.model.lm_head.weight - start, theirs.model.lm_head.weight - start) < 0.03
    unbroken = run("c")
    assert_same(snapshot(run("d", "c/checkpoint-3").optimizer), snapshot(unbroken.optimizer))


def test_optim_args_count_and_the_command_line_overrides_them(tmp_path, monkeypatch):
    def build(name, optim_args):
        return make_trainer(tmp_path, optim=name, optim_args=optim_args).create_optimizer()

    leanadam_hf.register(take_over=True)
    assert matrix_and_embedding(build("paged_adamw_8bit", "state=fp8")) == ("fp8", "fp32")
    assert matrix_and_embedding(build("paged_adamw_8bit", "embedding_state=int8")) == ("int8", "int8")
    group = build("adamw_torch_4bit", "block_size=64, bf16_stochastic_round=True").param_groups[0]
    assert (group["block_size"], group["weights"]) == (64, "stochastic")
    with pytest.raises(ValueError, match="Did you mean 'block_size'"):
        build("paged_adamw_8bit", "blocksize=64")

    variables = environment.for_command({"state": "int4"}, tmp_path / "mark")
    monkeypatch.setenv(environment.VARIABLE, variables[environment.VARIABLE])
    assert matrix_and_embedding(build("lean_adamw", "state=fp8")) == ("int4", "int4")
    assert (tmp_path / "mark").exists()
    assert matrix_and_embedding(build("paged_adamw_8bit", "state=fp8")) == ("int4", "fp32")
    assert matrix_and_embedding(build("adamw_torch_8bit", None)) == ("int4", "int4")
    with pytest.raises(ValueError, match="conflicts with state='int4'"):
        build("adamw_fp8", None)

    variables = environment.for_command({"state_overrides": {"c_attn": "bf16"}}, tmp_path / "mark")
    monkeypatch.setenv(environment.VARIABLE, variables[environment.VARIABLE])
    assert matrix_and_embedding(build("paged_adamw_8bit", None)) == ("bf16", "fp32")
    trainer = make_trainer(tmp_path, optim="paged_adamw_8bit")
    for name, param in trainer.model.named_parameters():  # as under LoRA
        param.requires_grad_("c_attn" not in name)
    assert "bf16" not in {each.format for each in trainer.create_optimizer().memory().tensors}


@pytest.mark.parametrize("name", ["paged_adamw_8bit", "lion_32bit", "adamw_torch_8bit"])
def test_a_trainer_that_makes_its_own_groups_gets_the_decay_that_it_had(tmp_path, name):
    def decays():
        cls, keywords = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)
        return keywords.get("weight_decay"), cls([torch.zeros(1)], **keywords).param_groups[0]["weight_decay"]

    arguments = make_arguments(tmp_path, optim=name, weight_decay=0.5)
    theirs = decays()
    leanadam_hf.register(take_over=True)
    assert decays() == theirs


def test_a_worker_that_has_not_taken_over_refuses_the_name_and_gives_the_remedy(tmp_path):
    leanadam_hf.register(take_over=True)
    sent = pickle.dumps(make_arguments(tmp_path, optim="paged_adamw_8bit"))
    assert issubclass(transformers.Trainer.get_optimizer_cls_and_kwargs(pickle.loads(sent))[0], leanadam.Optimizer)
    leanadam_hf.unregister()
    leanadam_hf.register()
    with pytest.raises(ValueError, match="take_over=True"):
        transformers.Trainer.get_optimizer_cls_and_kwargs(pickle.loads(sent))
