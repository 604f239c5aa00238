"""Trains T5 to fill in missing words, wholly in bf16, with `AdamWScale` and Kahan summation, as FlashT5 does."""

from __future__ import annotations

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import leanadam_hf
from corpus import read_text

DEFAULT_MODEL, WORDS, HELD_OUT = "google-t5/t5-small", 24, 32


def load_model(name: str | None) -> tuple[Any, Any]:
    try:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name or DEFAULT_MODEL)
        return model, transformers.AutoTokenizer.from_pretrained(name or DEFAULT_MODEL)
    except (OSError, ValueError) as error:
        if name:
            raise SystemExit(f"Can't load the model {name}: {str(error).splitlines()[0]}") from error
    print(f"Can't get {DEFAULT_MODEL} from the hub. Training a small model from scratch instead.")
    config = transformers.T5Config(
        vocab_size=384, d_model=128, d_ff=256, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config), transformers.ByT5Tokenizer()


def with_a_gap(words: list[str], tokenizer: Any) -> Any:
    start = random.randrange(WORDS - 3)
    source, target = [*words[:start], "<extra_id_0>", *words[start + 3 :]], ["<extra_id_0>", *words[start : start + 3]]
    return tokenizer(" ".join(source), text_target=" ".join(target), truncation=True, max_length=160)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a hub name or a folder (default: {DEFAULT_MODEL})")
    parser.add_argument("--text", type=Path, help="a text file (default: Python's reference manual)")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(argv)
    words = read_text(args.text).split()
    if args.steps < 1 or len(words) < 2 * HELD_OUT * WORDS:
        parser.error(f"it takes at least 1 step, and a text of {2 * HELD_OUT * WORDS} words")

    transformers.set_seed(0)
    model, tokenizer = load_model(args.model)
    starts = list(range(0, len(words) - WORDS + 1, WORDS))
    random.shuffle(starts)
    examples = [with_a_gap(words[start : start + WORDS], tokenizer) for start in starts[: HELD_OUT + 8 * args.steps]]

    leanadam_hf.register()
    with tempfile.TemporaryDirectory() as output_dir:
        arguments = transformers.Seq2SeqTrainingArguments(
            output_dir,
            optim="adamw_scale",
            optim_args="kahan_sum=true",
            learning_rate=2e-3,  # relative to each tensor's RMS
            adam_epsilon=1e-6,
            max_steps=args.steps,
            save_strategy="no",
            report_to=[],
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = transformers.Seq2SeqTrainer(
            model.to(torch.bfloat16),
            arguments,
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
            train_dataset=examples[HELD_OUT:],
            eval_dataset=examples[:HELD_OUT],
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]

    print(f"\nHeld-out loss: {before:.3f} before, {after:.3f} after {args.steps} steps")
    print(trainer.optimizer.optimizer.memory())  # accelerate wraps the optimizer


if __name__ == "__main__":
    main()
