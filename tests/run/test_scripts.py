"""Unedited scripts under `leanadam run`. Each first runs on the real bitsandbytes, in this process to save time."""

import runpy
import sys
from pathlib import Path

import accelerate.state
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from leanadam import cli
from support.launches import launch
from support.training import relative_error

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture
def run_stock(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        runpy.run_path(str(script), run_name="__main__")

    yield run
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def our_lines(result):
    return [
        line[line.index("leanadam") :]
        for line in result.stderr.splitlines()
        if "leanadam " in line or "leanadam:" in line
    ]


def distance(folder, weights_file, optimizer_file):
    """Between our movement from step 6 to step 12 and theirs, as a share of theirs."""
    assert "__bnb_optimizer_quant_state__" in torch.load(folder / "theirs/checkpoint-6" / optimizer_file)["state"][0]
    assert {
        int(each["step"]) for each in torch.load(folder / "ours/checkpoint-12" / optimizer_file)["state"].values()
    } == {12}
    start, theirs, ours = (
        torch.cat([each.flatten().float() for each in load_file(folder / checkpoint / weights_file).values()])
        for checkpoint in ("theirs/checkpoint-6", "theirs/checkpoint-12", "ours/checkpoint-12")
    )
    return relative_error(ours - start, theirs - start)


def save_tiny_llama(folder):
    words = ["<eos>", "<pad>", "+", "=", *map(str, range(16))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<eos>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    transformers.set_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)


@pytest.mark.parametrize("in_4_bits", [True, pytest.param(False, marks=pytest.mark.full)], ids=["QLoRA", "LoRA"])
def test_a_trl_script_resumes_what_bitsandbytes_began(tmp_path, run_stock, in_4_bits):
    save_tiny_llama(tmp_path / "model")
    flags = f"--model_name_or_path {tmp_path}/model --load_in_4bit {in_4_bits} --lora_r 32 --optim paged_adamw_8bit"
    flags += " --learning_rate 1e-3 --max_steps 12 --save_steps 6 --use_cpu --report_to none --disable_tqdm true"
    command = [SCRIPTS / "sft.py", *flags.split(), "--output_dir"]
    run_stock(*command, tmp_path / "theirs")
    resume = ("--resume_from_checkpoint", tmp_path / "theirs/checkpoint-6")
    run_stock(*command, tmp_path / "theirs", *resume)  # a resume has PEFT cast QLoRA's bf16 adapters to fp32
    result = launch("--placement", "swap", "python", *command, tmp_path / "ours", *resume)
    (line,) = our_lines(result)
    assert line.startswith("leanadam runs PagedAdamW8bit: state int8")
    assert "placement swap" in line
    assert ("Linear4bit" in result.stdout) == in_4_bits
    assert distance(tmp_path, "adapter_model.safetensors", "optimizer.pt") < 0.05  # with the moments lost, it is 0.48

    back = tmp_path / "back/checkpoint-12"
    back.parent.mkdir()
    cli.main(["convert", str(tmp_path / "ours/checkpoint-12"), "--to", "bitsandbytes", "-o", f"{back}/"])
    run_stock(*command, back.parent, "--resume_from_checkpoint", back, "--max_steps", 13)
    saved = torch.load(back.with_name("checkpoint-13") / "optimizer.pt")["state"][0]
    assert (saved["step"], saved["__bnb_optimizer_quant_state__"]["state1"].dtype) == (13, torch.uint8)


def test_a_diffusers_style_script_resumes_what_bitsandbytes_began(tmp_path, run_stock):
    command = [SCRIPTS / "denoise.py", "--use_8bit_adam", "--output_dir"]
    run_stock(*command, tmp_path / "theirs")
    resume = ("--resume_from_checkpoint", tmp_path / "theirs/checkpoint-6")
    result = launch("accelerate", "launch", "--cpu", *command, tmp_path / "ours", *resume, HF_HOME=str(tmp_path))
    (line,) = our_lines(result)
    assert line.startswith("leanadam runs AdamW8bit: state int8")
    assert distance(tmp_path, "model.safetensors", "optimizer.bin") < 0.05


def assert_each_child_has(state, workers, result):
    for who in ("spawn", "itself", "fork"):
        assert result.stdout.count(f"{who} has {state}") == workers
    assert "no optimizer" not in result.stderr


@pytest.mark.full
def test_a_shell_scripts_module_and_its_spawned_and_forked_children_are_taken_over():
    assert_each_child_has("int8", 1, launch("sh", "-c", "PYTHONPATH=.:$PYTHONPATH python -m children", cwd=SCRIPTS))


@pytest.mark.full
@pytest.mark.parametrize(
    ("launcher", "workers"),
    [
        ("torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 --nproc-per-node 2", 2),
        ("deepspeed --num_accelerators 1 --master_addr 127.0.0.1", 1),
    ],
)
def test_options_reach_the_workers_of_a_launcher_and_their_children(launcher, workers):
    result = launch("--state", "int4", *launcher.split(), SCRIPTS / "children.py", DS_ACCELERATOR="cpu")
    assert_each_child_has("int4", workers, result)
