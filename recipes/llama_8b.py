"""A full fine-tune of an 8B Llama on one 24 GB GPU with 64 GB of RAM, through the stock Trainer.

The GPU holds the bf16 weights, the activations and two gradients at a time. The host holds 8-bit state and the fp32
sums of the gradients, about 49 GB, which visit the GPU in tiles. Clipping and accumulation work as ever. The sizes are
calculated: see `leanadam plan 8B --gpu 24GB --ram 64GB`.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import transformers

import leanadam_hf
from corpus import read_text

OPTIONS = "placement=swap, gradients=offload"
_SHAPE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
LLAMA_8B, SMALL = (
    dict(zip(_SHAPE_KEYS, sizes, strict=True)) for sizes in ((128256, 4096, 14336, 32, 32, 8), (256, 128, 448, 2, 4, 1))
)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help="a hub name or a folder (default: Llama 3 8B's shapes, with random weights)")
    source.add_argument("--small", action="store_true", help="a scaled-down Llama, for any CPU")
    parser.add_argument("--text", type=Path, help="a text file (default: Python's reference manual)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, help="a folder to save the trained model in")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not (args.small or args.model or torch.accelerator.is_available()):
        parser.error("torch finds no GPU: try --small")

    transformers.set_seed(0)
    text, sequence = read_text(args.text), 64 if args.small else 2048
    if args.model:
        tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    else:
        tokens, config = list(text.encode()), transformers.LlamaConfig(**SMALL if args.small else LLAMA_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    rows = torch.tensor(tokens).split(sequence)[: max(len(tokens) // sequence, 1)]

    leanadam_hf.register()
    arguments = transformers.TrainingArguments(
        str(args.output or "."),
        optim="adamw_8bit",
        optim_args=OPTIONS,
        learning_rate=3e-3 if args.small else 1e-5,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        max_grad_norm=1.0,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        logging_steps=max(args.steps // 10, 1),
        save_strategy="no",
        report_to=[],
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train()
    if args.output:
        trainer.save_model()
    print(trainer.optimizer.optimizer.memory())


if __name__ == "__main__":
    main()
