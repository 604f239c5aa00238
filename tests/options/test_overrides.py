"""`state_overrides` by name, in the core and through each framework."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import leanadam
from support.training import train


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
