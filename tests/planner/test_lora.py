"""The planner's LoRA and QLoRA against what peft and bitsandbytes really make."""

import json
import re

import peft
import pytest
import torch
import transformers

import leanadam
from leanadam.cli import main

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**SIZES, "intermediate_size": 176, "num_key_value_heads": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", LLAMA),
    "tied": ("LlamaForCausalLM", {**LLAMA, "tie_word_embeddings": True, "attention_bias": True}),
    "gpt2": ("GPT2LMHeadModel", {**SIZES, "n_positions": 32}),
    "t5": ("T5ForConditionalGeneration", {**SIZES, "d_ff": 96, "d_kv": 16}),
    "mixtral": ("MixtralForCausalLM", {**LLAMA, "num_local_experts": 4}),
    "qwen": ("Qwen3MoeForCausalLM", {**LLAMA, "num_experts": 8, "moe_intermediate_size": 32}),
}


def build(name):
    kind = getattr(transformers, MODELS[name][0])
    return kind(kind.config_class(**MODELS[name][1])).to(torch.bfloat16)


def pasted(report, name):
    """What the report tells its reader to build."""
    names = {"LoraConfig": peft.LoraConfig, "BitsAndBytesConfig": transformers.BitsAndBytesConfig}
    return eval(re.search(rf"{name}\(.*", str(report))[0], names)


def bytes_of(model):
    tensors = list(model.parameters())
    for packed in [param.quant_state for param in tensors if hasattr(param, "quant_state")]:
        tensors += [packed.absmax, packed.code]
        tensors += [packed.offset, packed.state2.absmax, packed.state2.code] if packed.nested else []
    return sum(tensor.nbytes for tensor in tensors)


def assert_describes(report, model):
    row, trained = report.configurations[0], [param for param in model.parameters() if param.requires_grad]
    assert (report.trainable_parameters, report.parameters) == model.get_nb_trainable_parameters()
    assert (row.weight_bytes, row.gradient_bytes) == (bytes_of(model), sum(param.nbytes for param in trained))
    assert row.optimizer_device_bytes + row.optimizer_host_bytes == leanadam.AdamW(trained).memory().state_bytes


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        *((name, "all-linear") for name in MODELS),
        ("llama", "q_proj, v_proj"),
        ("llama", '["layers.1.mlp.up_proj", "embed_tokens", "lm_head"]'),
        ("gpt2", ["c_attn"]),
        ("mixtral", "q_proj,v_proj"),
        ("mixtral", "w1 w2 w3"),
        ("qwen", "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"),
    ],
)
def test_lora_has_pefts_parameters(name, modules):
    report = leanadam.plan(model := build(name), "24GB", "64GB", lora_rank=4, lora_modules=modules)
    assert all(param.requires_grad for param in model.parameters())
    assert_describes(report, peft.get_peft_model(model, pasted(report, "LoraConfig")))


@pytest.mark.parametrize("name", MODELS)
def test_qlora_has_bitsandbytes_bytes(name, tmp_path):
    report = leanadam.plan(model := build(name), "24GB", "64GB", lora_rank=4, qlora=True)
    model.save_pretrained(tmp_path)
    base = model.from_pretrained(tmp_path, quantization_config=pasted(report, "BitsAndBytesConfig"), device_map="cpu")
    assert_describes(report, peft.get_peft_model(base, pasted(report, "LoraConfig")))


def test_a_model_that_is_quantized_or_adapted_already_is_planned_as_it_is(tmp_path):
    (model := build("llama")).save_pretrained(tmp_path)
    single = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = model.from_pretrained(tmp_path, quantization_config=single, device_map="cpu")
    before = leanadam.plan(base, "24GB", "64GB", lora_rank=4)
    adapted = peft.get_peft_model(base, pasted(before, "LoraConfig"))
    assert_describes(before, adapted)
    assert_describes(leanadam.plan(adapted, "24GB", "64GB"), adapted)
    with pytest.raises(ValueError, match="adapters already"):
        leanadam.plan(adapted, "24GB", "64GB", lora_rank=4)


def test_a_count_has_a_llamas_modules(capsys):
    main(["plan", "8B", "--gpu", "T4", "--lora_rank=16", "--qlora", "--json"])  # as trainers spell it
    report = json.loads(capsys.readouterr().out)
    assert report["trainable_parameters"] == pytest.approx(
        41_943_040, rel=0.05
    )  # Llama 3 8B's, which is a little deeper and narrower
    assert report["configurations"][0]["fits"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--qlora", "needs lora_rank"),
        ("--lora-modules q_proj", "needs lora_rank"),
        ("--lora-rank 0", "Invalid lora_rank"),
        ("--lora-rank 8 --lora-modules q_proj,vproj", "no 'vproj'. Did you mean 'v_proj'"),
        ("--lora-rank 8 --lora-modules all-linear,lm_head", "stands alone"),
        ("--lora-rank 8 --lora-modules ,", "Give names"),
    ],
)
def test_refusals(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["plan", "8B", "--gpu", "24GB", *flags.split()])
