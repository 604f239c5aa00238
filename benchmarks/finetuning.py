"""distilgpt2 with bf16 weights at a rate of 2e-5, where rounding to nearest loses most updates.

The reference is mixed precision as it is usually done: torch's AdamW on fp32 masters, with the same bf16 forward pass.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.contenders import LOW_BIT_PEERS, TORCH, ours, peer
from benchmarks.language_model import backward
from benchmarks.paired import REFERENCE, Builder, compare, on_parameters, parse_arguments, warm_up_and_decay
from benchmarks.results import report
from leanadam.weights import WEIGHT_MODES

MODEL, SEQUENCE, _HELD_OUT_ROWS = "distilbert/distilgpt2", 128, 24


def on_fp32_masters(params: Iterable[torch.Tensor], **options: Any) -> torch.optim.Optimizer:
    masters = {param: param.detach().float() for param in params}

    def take_gradients(*_: Any) -> None:
        for param, master in masters.items():
            master.grad = None if param.grad is None else param.grad.float()

    def give_weights(*_: Any) -> None:
        for param, master in masters.items():
            param.detach().copy_(master)

    optimizer = TORCH(masters.values(), **options)
    optimizer.register_step_pre_hook(take_gradients)
    optimizer.register_step_post_hook(give_weights)
    return optimizer


CONTENDERS = {
    REFERENCE: on_fp32_masters,
    **{f"fp32, {weights}": ours(weights=weights) for weights in WEIGHT_MODES},
    **{f"{state}, stochastic": ours(state=state) for state in ("int8", "fp8", "int4")},
    "int8, exact": ours(state="int8", weights="exact"),
    "bitsandbytes 8-bit": LOW_BIT_PEERS["bitsandbytes 8-bit"],
    **{
        f"torchao {bits}-bit, stochastic": peer("torchao.optim", f"AdamW{bits}bit", bf16_stochastic_round=True)
        for bits in (8, 4)
    },
}


def read_texts(wikitext: Path) -> list[torch.Tensor]:
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    files = (wikitext / name for name in ("valid.txt", "test.txt"))
    return [torch.tensor(tokenizer(path.read_text("utf-8-sig"), verbose=False)["input_ids"]) for path in files]


def held_out_loss(texts: list[torch.Tensor], steps: int, build: Builder, seed: int) -> float:
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()  # no dropout
    optimizer, generator = build(model, lr=2e-5, weight_decay=0.01), torch.Generator()
    schedule = warm_up_and_decay(optimizer, steps)
    generator.manual_seed(seed)
    for _ in range(steps):
        backward(model, texts[0], generator, SEQUENCE, batch=2)
        optimizer.step()
        schedule.step()
    model.float()
    batches = texts[1].unfold(0, SEQUENCE, len(texts[1]) // _HELD_OUT_ROWS)[:_HELD_OUT_ROWS].split(4)
    with torch.no_grad():
        return sum(float(model(rows, labels=rows).loss) for rows in batches) / len(batches)


def main() -> None:
    args = parse_arguments(__doc__, seeds=3, steps=40)
    texts = read_texts(args.wikitext)
    print(f"Before training: {held_out_loss(texts, 0, on_parameters(TORCH), 0):.4f}")
    report(
        "finetuning", compare(CONTENDERS, args.seeds, functools.partial(held_out_loss, texts, args.steps)), args.keep
    )


if __name__ == "__main__":
    main()
