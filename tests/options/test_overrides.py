"""`state_overrides` by name, in the core and through each framework."""

import copy
import pickle

import peft
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import leanadam
import leanadam_hf
import leanadam_lightning
from support import hf_runs, lightning_runs
from support.networks import batches
from support.training import assert_same, snapshot, train


def make_model():
    def linear():
        return nn.Linear(64, 64, bias=False)

    torch.manual_seed(0)
    layers = nn.ModuleDict({name: nn.ModuleDict({"up": linear(), "head": linear()}) for name in ("1", "10")})
    return nn.ModuleDict({"embed": linear(), "layers": layers, "head": linear()})


def formats(optimizer):
    return " ".join(tensor.format for tensor in optimizer.memory().tensors)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"embed": "fp32"}, "fp32 int8 int8 int8 int8 int8"),
        ({"layers.1": "fp32"}, "int8 fp32 fp32 int8 int8 int8"),
        ({"head": "FP32"}, "int8 int8 fp32 int8 fp32 fp32"),
        ({"head.weight": "fp32"}, "int8 int8 int8 int8 int8 fp32"),
        ({"*.emb*": "fp32", "layers.*.up": "int4"}, "fp32 int4 int8 int4 int8 int8"),
        ({"layers": "int4", "layers.10": "fp32"}, "int8 int4 int4 fp32 fp32 int8"),
        ({"layers.10": "fp32", "layers": "int4"}, "int8 int4 int4 fp32 fp32 int8"),
        ({"module._orig_mod.embed.weight": "fp32"}, "fp32 int8 int8 int8 int8 int8"),
    ],
)
def test_names_and_patterns_pick_parameters(overrides, expected):
    assert formats(leanadam.AdamW8bit(make_model().named_parameters(), state_overrides=overrides)) == expected
    assert (
        formats(leanadam.AdamW8bitConfig(state_overrides=overrides).build(make_model().named_parameters())) == expected
    )


@pytest.mark.parametrize(
    "text",
    [
        "embed:fp32,layers.*.up:int4",
        "embed: fp32, layers.*.up: int4",
        "{embed=fp32, layers.*.up = INT4,}",
        '{"embed": "fp32", "layers.*.up": "int4"}',
        "{\u2018embed\u2019: \u2018fp32\u2019;\r\n 'layers.*.up': 'int4'}",
    ],
)
def test_every_way_to_type_them_gives_one_config(text):
    config = leanadam.AdamW8bitConfig.parse(f"lr=0.5, state_overrides={text}, seed=3")
    expected = leanadam.AdamW8bitConfig(lr=0.5, state_overrides={"embed": "fp32", "layers.*.up": "int4"}, seed=3)
    assert {config} == {expected} == {pickle.loads(pickle.dumps(config))}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"emb": "fp32"}, "'emb' matches no parameter. Did you mean 'embed'"),
        ({"embed": "fp31"}, "Did you mean 'fp32'"),
        ({0: "fp32"}, "name in quotes"),
        ("embed", "give a dict"),
        ("embed:fp32, head", "give a dict"),
        ("embed:fp32, embed:int4", "twice"),
        ({"layers.1": "fp32", "up": "int4"}, "different formats"),
    ],
)
def test_refusals(overrides, cause):
    with pytest.raises(ValueError, match=cause):
        leanadam.AdamW8bit(make_model().named_parameters(), state_overrides=overrides)


def test_names_need_named_parameters_or_the_model():
    model = make_model()
    model["head"].weight = model["embed"].weight
    with pytest.raises(ValueError, match="named_parameters"):
        leanadam.AdamW8bit(model.parameters(), state_overrides={"embed": "fp32"})
    overrides = leanadam.match_state_overrides(model, {"head.weight": "fp32"})
    assert formats(leanadam.AdamW8bit(model.parameters(), state_overrides=overrides)) == "fp32 int8 int8 int8 int8"
    with pytest.raises(ValueError, match="different formats"):
        leanadam.match_state_overrides(model, {"head.weight": "fp32", "embed": "int4"})


def test_wrappers_change_nothing():
    model = make_model()
    head, up = model["head"].weight, model["layers"]["1"]["up"].weight
    overrides = {"head.weight": "fp32", "layers.1.up.weight": "int4"}
    model["layers"]["1"] = checkpoint_wrapper(model["layers"]["1"])
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    assert leanadam.match_state_overrides(wrapped, overrides) == {head: "fp32", up: "int4"}

    tuned = peft.get_peft_model(make_model(), peft.LoraConfig(target_modules=["up"], modules_to_save=["embed"]))
    found = leanadam.match_state_overrides(tuned, {"embed.weight": "fp32", "layers.1.up": "int4", "head": "bf16"})
    assert {name.split("model.")[-1]: found[param] for name, param in tuned.named_parameters() if param in found} == {
        "embed.modules_to_save.default.weight": "fp32",
        "layers.1.up.lora_A.default.weight": "int4",
        "layers.1.up.lora_B.default.weight": "int4",
    }


@pytest.mark.parametrize("clone", [lambda each: each, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_patterns_reach_groups_that_are_added_later(clone):
    named = list(make_model().named_parameters())
    optimizer = clone(leanadam.AdamW8bit(named[:3], state_overrides={"up": "int4", named[0][1]: "fp32"}))
    optimizer.add_param_group({"params": named[3:]})
    assert formats(train(optimizer, 1)) == "fp32 int4 int8 int4 int8 int8"


def test_the_trainer_takes_them_in_optim_args_and_resumes_exactly(tmp_path):
    def make_trainer(folder):
        optim_args = "state_overrides={lm_head: fp32, h.*.mlp: int4}, embedding_state=bf16"
        return hf_runs.make_trainer(tmp_path / folder, optim="adamw_8bit", optim_args=optim_args)

    leanadam_hf.register()
    try:
        unbroken, resumed = make_trainer("a"), make_trainer("b")
        unbroken.train()
        resumed.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-3"))
    finally:
        leanadam_hf.unregister()
    by_shape = {tensor.shape: tensor.format for tensor in resumed.optimizer.optimizer.memory().tensors}
    assert [by_shape[shape] for shape in ((128, 64), (64, 192), (64, 256))] == ["fp32", "int8", "int4"]
    assert_same(snapshot(resumed.optimizer), snapshot(unbroken.optimizer))


class WithConfig(type(lightning_runs.make_module())):
    def __init__(self, optimizer: leanadam.Config):
        super().__init__()
        self.config = optimizer

    def train_dataloader(self):
        return batches(2)

    def configure_optimizers(self):
        return leanadam_lightning.configure_optimizers(self, self.config)


YAML = """
trainer: {max_epochs: 1, accelerator: cpu, enable_progress_bar: false, enable_model_summary: false}
model:
  optimizer:
    class_path: leanadam.AdamW8bitConfig
    init_args:
      state_overrides:
        network.0.weight: fp32
        "*.3": int4
"""


def test_lightning_clis_yaml_says_them_and_so_does_the_yaml_that_it_saves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py"])
    (tmp_path / "run.yaml").write_text(YAML)
    run = "lightning_logs/version_0"
    resume = ["--ckpt_path", f"{run}/checkpoints/epoch=0-step=2.ckpt", "--trainer.max_epochs", "2"]
    for arguments in (["run.yaml"], [f"{run}/config.yaml", *resume]):
        cli = LightningCLI(WithConfig, args=["fit", "--config", *arguments], auto_configure_optimizers=False)
        assert formats(cli.trainer.optimizers[0]).startswith("fp32 int4")
    assert cli.trainer.global_step == 4
