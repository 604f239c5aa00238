import peft
import pytest
import torch
import transformers
from torch import nn

import leanadam
from support.hf_runs import make_model
from support.networks import make_network
from support.training import params_of, train

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


def hidden(model, **options):
    """The last parts of the names that get Muon, by the flags that their groups have. Every parameter steps once."""
    names = {param: name.removesuffix(".weight").removesuffix(".default") for name, param in model.named_parameters()}
    groups = leanadam.muon_groups(model, **options)
    found = {
        tuple(key for key in ("stacked", "transposed") if group.get(key)): {
            names[param].rpartition(".")[2] for param in group["params"]
        }
        for group in groups
        if group["rule"] == "muon"
    }
    assert sorted(map(id, params_of(train(leanadam.Muon(groups), 1)))) == sorted(map(id, names))
    return found


@pytest.mark.parametrize("tied", [False, True])
def test_a_llamas_embedding_head_and_norms_get_adamw(tied):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=tied))
    assert hidden(model) == {(): {*ATTENTION, "gate_proj", "up_proj", "down_proj"}}
    assert hidden(model, adam=["mlp.", "o_proj"]) == {(): ATTENTION - {"o_proj"}}
    assert hidden(model.model) == hidden(nn.ModuleDict({"model": model, "after": nn.Linear(4, 4)})) == hidden(model)


def test_gpt2s_matrices_are_transposed():
    assert hidden(make_model()) == {("transposed",): {"c_attn", "c_proj", "c_fc"}}


def test_a_classifiers_head_gets_adamw():
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))
    assert hidden(model) == {(): {"query", "key", "value", "dense"}}


def test_a_head_with_any_name_and_place_is_told_by_the_vocabulary():
    layers = {"out": nn.Linear(8, 99), "tokens": nn.Embedding(99, 8), "mix": nn.Linear(8, 8), "value": nn.Linear(8, 2)}
    assert hidden(nn.ModuleDict(layers)) == {(): {"mix"}}
    assert hidden(nn.ModuleDict({"twin": nn.Linear(8, 99), **layers})) == {(): {"twin", "out", "mix"}}


def test_stacks_of_experts_are_marked_and_their_biases_get_adamw():
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "num_key_value_heads": 2, "head_dim": 8}
    found = hidden(transformers.GptOssForCausalLM(transformers.GptOssConfig(**SIZES, **experts)))
    assert [names for flags, names in found.items() if "stacked" in flags] == [{"gate_up_proj", "down_proj"}]
    assert found[()] == ATTENTION


def test_lora_factors_get_muon_but_for_those_of_the_embedding_and_the_head():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens", "lm_head"]))
    trainable = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    muon, adam = leanadam.Muon(leanadam.muon_groups(model, trainable)).param_groups
    assert [name.split(".")[-4:-2] for name in muon["param_names"]] == [["q_proj", "lora_A"], ["q_proj", "lora_B"]]
    assert len(adam["params"]) == 4


def test_only_hidden_convolutions_that_mix_all_channels_get_muon():
    layers = {
        "first": nn.Conv2d(3, 8, 3),
        "planar": nn.Conv2d(8, 8, 3),
        "linear": nn.Conv1d(8, 8, 3),
        "upward": nn.ConvTranspose2d(8, 8, 2),
        "depthwise": nn.Conv2d(8, 8, 3, groups=8),
        "norm": nn.LayerNorm((8, 8)),
        "last": nn.Linear(8, 8),
    }
    model = nn.ModuleDict(layers)
    model.positions = nn.Parameter(torch.zeros(1, 8, 8))
    assert hidden(model) == {(): {"planar", "linear"}, ("transposed",): {"upward"}}


def test_given_groups_keep_their_options_and_a_frozen_matrix_can_thaw():
    model = make_network().requires_grad_(False)
    first, *others = model.parameters()
    given = [{"params": [others[0], first], "lr": 0.5}, {"params": others[1:], "rule": "lion"}]
    groups = leanadam.muon_groups(model, given)
    assert [(each["rule"], each.get("lr"), len(each["params"])) for each in groups] == [
        ("muon", 0.5, 1),
        ("adam", 0.5, 1),
        ("lion", None, 4),
    ]
    assert "rule" not in given[0]
    assert leanadam.muon_groups(model)[0]["params"] == [first]


def test_it_says_when_nothing_gets_muon_or_a_name_matches_nothing():
    with pytest.warns(RuntimeWarning, match="no hidden matrix"):
        leanadam.muon_groups(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="router"):
        leanadam.muon_groups(make_network(), adam="router")
