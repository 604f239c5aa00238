import sys

import pytest
import torch
import transformers
from transformers.training_args import OptimizerNames

import leanadam
import leanadam_hf
from support.training import assert_same, run_python, snapshot


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    leanadam_hf.register()
    yield
    leanadam_hf.unregister()


def make_trainer(folder, **arguments):
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=128, n_positions=16, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 16))]
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=6, save_steps=3, report_to=[], use_cpu=True, disable_tqdm=True, **arguments
    )
    return transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows)


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("name", leanadam.VARIANTS)
def test_each_name_trains_and_resumes_exactly(tmp_path, name):
    unbroken, resumed = (make_trainer(tmp_path / run, optim=name, learning_rate=0.01, weight_decay=0.1) for run in "ab")
    start = unbroken.model.lm_head.weight.clone()
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-3"))
    assert type(unbroken.optimizer.optimizer) is leanadam.VARIANTS[name].config.optimizer_class
    assert not torch.equal(unbroken.model.lm_head.weight, start)
    assert_same(snapshot(resumed.optimizer), snapshot(unbroken.optimizer))


@pytest.mark.usefixtures("registered")
def test_the_trainers_arguments_reach_the_optimizer(tmp_path):
    arguments = {"learning_rate": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "weight_decay": 0.25}
    trainer = make_trainer(tmp_path, optim="lean_adamw", optim_args="State=int4, amsgrad=True", **arguments)
    trainer.create_optimizer()
    keys = ("lr", "betas", "eps", "state", "amsgrad", "weight_decay")
    assert [[group[key] for key in keys] for group in trainer.optimizer.param_groups] == [
        [0.5, (0.9, 0.9), 1e-3, "int4", True, decay] for decay in (0.25, 0.0)
    ]


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize(
    ("typed", "message"), [("blocksize=64", "Did you mean"), ("weight_decay=0.3", "TrainingArguments")]
)
def test_optim_args_that_would_do_nothing_are_refused(tmp_path, typed, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tmp_path, optim="adamw_8bit", optim_args=typed).create_optimizer()


@pytest.mark.usefixtures("registered")
def test_other_names_stay_as_they_were(tmp_path):
    trainer = make_trainer(tmp_path, optim="adamw_torch")
    assert trainer.get_optimizer_cls_and_kwargs(trainer.args)[0] is torch.optim.AdamW
    with pytest.raises(ImportError, match="bitsandbytes"):
        make_trainer(tmp_path, optim="adamw_bnb_8bit").create_optimizer()


@pytest.mark.usefixtures("registered")
def test_saved_arguments_load_without_the_adapter(tmp_path):
    torch.save(make_trainer(tmp_path, optim="lean_adamw").args, tmp_path / "training_args.bin")
    leanadam_hf.unregister()
    assert torch.load(tmp_path / "training_args.bin", weights_only=False).optim == "lean_adamw"


def test_unregister_undoes_register(tmp_path):
    def stock_parts():
        return list(OptimizerNames), dict(OptimizerNames.__members__), transformers.Trainer.get_optimizer_cls_and_kwargs

    before = stock_parts()
    leanadam_hf.register()
    leanadam_hf.register()
    assert stock_parts() != before
    leanadam_hf.unregister()
    assert stock_parts() == before
    with pytest.raises(ValueError, match="lean_adamw"):
        make_trainer(tmp_path, optim="lean_adamw")


def test_importing_alone_changes_nothing():
    assert run_python("-c", "import sys, leanadam_hf; print('transformers' in sys.modules)").strip() == "False"
