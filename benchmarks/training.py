"""A small Llama from scratch: held-out loss under each state format, and under the peers, minus fp32 AdamW's."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
import transformers

import leanadam
from benchmarks.contenders import LOW_BIT_PEERS, TORCH, Factory, ours
from benchmarks.language_model import SEQUENCE, VOCABULARY, backward, read_words
from benchmarks.paired import REFERENCE, Builder, compare, parse_arguments, warm_up_and_decay
from benchmarks.results import report

_HELD_OUT_ROWS = 1024


def with_fp32_embedding(state: Any) -> Factory:
    def build(params: Any, **options: Any) -> torch.optim.Optimizer:
        embedding, *others = params
        return leanadam.AdamW([embedding, *others], state=state, state_overrides={embedding: "fp32"}, **options)

    return build


CONTENDERS = {
    REFERENCE: TORCH,
    **{state: ours(state=state) for state in ("fp32", "bf16", "fp16", "int8", "fp8", "int4")},
    **{f"{state}, fp32 embedding state": with_fp32_embedding(state) for state in ("int8", "int4")},
    **LOW_BIT_PEERS,
}


def read_texts(wikitext: Path) -> list[torch.Tensor]:
    train = wikitext / "valid.txt"
    return [read_words(train), read_words(wikitext / "test.txt", vocabulary_of=train)]


def held_out_loss(texts: list[torch.Tensor], steps: int, beta2: float, build: Builder, seed: int) -> float:
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
    )
    model, generator = transformers.LlamaForCausalLM(config), torch.Generator().manual_seed(seed)
    optimizer = build(model, lr=1e-3, betas=(0.9, beta2), weight_decay=0.1)
    schedule = warm_up_and_decay(optimizer, steps)
    for _ in range(steps):
        backward(model, texts[0], generator)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    batches = texts[1].unfold(0, SEQUENCE, SEQUENCE)[:_HELD_OUT_ROWS].split(32)
    with torch.no_grad():
        return sum(float(model(rows, labels=rows).loss) for rows in batches) / len(batches)


def main() -> None:
    args = parse_arguments(__doc__, seeds=5, steps=600)
    texts = read_texts(args.wikitext)
    rows = [
        {"beta2": beta2, **row}
        for beta2 in (0.999, 0.95)
        for row in compare(CONTENDERS, args.seeds, functools.partial(held_out_loss, texts, args.steps, beta2))
    ]
    report("training", rows, args.keep)


if __name__ == "__main__":
    main()
