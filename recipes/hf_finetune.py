"""Fine-tunes a causal language model through the stock `transformers.Trainer`, with a leanadam optimizer.

`leanadam_hf.register()` and `optim=` are the only lines that concern leanadam.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import leanadam
import leanadam_hf
from corpus import read_text

DEFAULT_MODEL = "distilbert/distilgpt2"
SEQUENCE, BATCH, HELD_OUT = 128, 2, 16


def load_model(name: str | None) -> tuple[Any, Callable[[str], list[int]], float]:
    """The model, its tokenizer as a function, and a learning rate that suits it."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name or DEFAULT_MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(name or DEFAULT_MODEL)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        if name:
            raise SystemExit(f"Can't load the model {name}: {reason}") from error
        print(f"Can't get {DEFAULT_MODEL} from the hub: {reason}\nTraining a small model from scratch instead.")
        config = transformers.GPT2Config(
            vocab_size=256, n_positions=SEQUENCE, n_embd=256, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
        )
        return transformers.GPT2LMHeadModel(config), lambda text: list(text.encode()), 1e-3
    return model, lambda text: tokenizer(text, verbose=False)["input_ids"], 1e-4


def split(tokens: list[int]) -> tuple[list[dict[str, torch.Tensor]], list[dict[str, torch.Tensor]]]:
    """Training examples, and held-out ones from evenly spaced places in the text."""
    count = len(tokens) // SEQUENCE
    if count < 2:
        raise SystemExit(f"The text has {len(tokens)} tokens, and at least {2 * SEQUENCE} are needed.")
    examples = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens[: count * SEQUENCE]).view(count, -1)]
    held_out = range(0, count, max(count // HELD_OUT, 10))
    return [each for index, each in enumerate(examples) if index not in held_out], [examples[i] for i in held_out]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a hub name or a folder (default: {DEFAULT_MODEL})")
    parser.add_argument("--text", type=Path, help="a text file (default: Python's reference manual)")
    parser.add_argument("--optim", default="adamw_8bit", type=str.lower, choices=leanadam.VARIANTS)
    parser.add_argument("--optim-args", help="the optimizer's options, such as 'amsgrad=true, block_size=128'")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    transformers.set_seed(0)
    transformers.logging.set_verbosity_error()
    text = read_text(args.text)
    model, tokenize, learning_rate = load_model(args.model)
    train, held_out = split(tokenize(text))

    leanadam_hf.register()
    with tempfile.TemporaryDirectory() as output_dir:
        arguments = transformers.TrainingArguments(
            output_dir,
            optim=args.optim,
            optim_args=args.optim_args,
            max_steps=args.steps,
            learning_rate=learning_rate,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            logging_steps=10,
            disable_tqdm=False,
            save_strategy="no",
            report_to=[],
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=train, eval_dataset=held_out)
        try:
            trainer.create_optimizer()
        except ValueError as error:
            parser.error(f"--optim-args: {error}")
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]

    print(f"\nHeld-out loss: {before:.3f} before, {after:.3f} after {args.steps} steps of {args.optim}")
    print(trainer.optimizer.optimizer.memory())  # accelerate wraps the optimizer


if __name__ == "__main__":
    main()
