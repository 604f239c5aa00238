"""distilgpt2 with bf16 weights at a rate of 2e-5, where rounding to nearest loses most updates.

The reference is mixed precision as it is usually done: torch's AdamW on fp32 masters, with the same bf16 forward pass.
"""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

import leanadam
from benchmarks.bf16_products import fast_bf16_products
from benchmarks.contenders import LOW_BIT_PEERS, TORCH, Factory, ours, peer
from benchmarks.language_model import backward
from benchmarks.paired import REFERENCE, rows_of, warm_up_and_decay
from benchmarks.results import report
from leanadam.weights import WEIGHT_MODES

MODEL, SEQUENCE, _HELD_OUT_ROWS = "distilbert/distilgpt2", 128, 24
STEPS, SEEDS = 30, 3

Builder = Callable[..., torch.optim.Optimizer]
"""From a model and AdamW's keywords."""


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


def _muon(model: torch.nn.Module, **options: Any) -> torch.optim.Optimizer:
    return leanadam.Muon8bit(leanadam.muon_groups(model), adjust_lr_fn="match_rms_adamw", weights="exact", **options)


def _on_parameters(factory: Factory) -> Builder:
    return lambda model, **options: factory(model.parameters(), **options)


_FACTORIES = {
    REFERENCE: on_fp32_masters,
    **{f"fp32, {weights}": ours(weights=weights) for weights in WEIGHT_MODES},
    **{f"{state}, stochastic": ours(state=state) for state in ("int8", "int4")},
    "bitsandbytes 8-bit": LOW_BIT_PEERS["bitsandbytes 8-bit"],
    "torchao 8-bit, stochastic": peer("torchao.optim", "AdamW8bit", bf16_stochastic_round=True),
    "int8, exact": ours(state="int8", weights="exact"),
    "factored, exact": ours(cls=leanadam.AdamWFactored, weights="exact"),
}
CONTENDERS = {
    **{name: _on_parameters(factory) for name, factory in _FACTORIES.items()},
    "8-bit Muon, exact": _muon,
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
        with fast_bf16_products():
            backward(model, texts[0], generator, SEQUENCE, batch=2)
        # torchao compiles its step, which it can't in there.
        with fast_bf16_products() if isinstance(optimizer, leanadam.Muon) else contextlib.nullcontext():
            optimizer.step()
        schedule.step()
    model.float()
    batches = texts[1].unfold(0, SEQUENCE, len(texts[1]) // _HELD_OUT_ROWS)[:_HELD_OUT_ROWS].split(4)
    with torch.no_grad():
        return sum(float(model(rows, labels=rows).loss) for rows in batches) / len(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="a folder with WikiText-2's valid.txt, to train on, and test.txt")
    parser.add_argument("--steps", type=int, default=STEPS)
    args = parser.parse_args()
    texts = read_texts(args.wikitext)
    before = held_out_loss(texts, 0, CONTENDERS[REFERENCE], 0)
    unfinished = Path(f"build/bench/finetuning-{args.steps}.json")  # an interrupted command goes on from it
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    ended = json.loads(unfinished.read_text()) if unfinished.exists() else {}
    losses: dict[str, list[float]] = {name: ended.get(name, []) for name in CONTENDERS}
    for seed in range(SEEDS):
        for name in [name for name, own in losses.items() if len(own) == seed]:
            losses[name].append(held_out_loss(texts, args.steps, CONTENDERS[name], seed))
            unfinished.write_text(json.dumps(losses))
            print(f"seed {seed}, {name}: {losses[name][-1]:.5f}", flush=True)
    report("finetuning", rows_of(losses | {"no training": [before] * SEEDS}), keep=args.steps == STEPS)
    unfinished.unlink()


if __name__ == "__main__":
    main()
