"""The gain of int8 Lion on a pretrained model's gradients, whose columns are more uneven than those of a small one.

Training that model for thousands of steps would take too long. So this keeps eight rows of the gradients of four layers
for 48 batches, and each step gets the sum of two of those.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

import leanadam
from benchmarks.fidelity import Shadow
from benchmarks.results import report

MODEL, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", (2, 11, 20, 28)
BATCHES, SEQUENCE, ROWS, MEASURED_STEPS = 48, 64, 8, 300


def record_gradients(text: str) -> list[torch.Tensor]:
    """For each matrix, with the batches along the first dimension."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text[:400_000], return_tensors="pt").input_ids
    watched = [each.requires_grad_() for n in LAYERS for each in model.model.layers[n].parameters() if each.ndim == 2]
    batches = []
    for start in range(0, 1500 * BATCHES, 1500):
        loss = model(row := ids[:, start : start + SEQUENCE], labels=row).loss
        batches.append([grad[:: len(grad) // ROWS].clone() for grad in torch.autograd.grad(loss, watched)])
    return list(map(torch.stack, zip(*batches, strict=True)))


def gain(recorded: list[torch.Tensor], beta2: float) -> float:
    """After four times the steps that the momentum remembers."""
    like, generator = [each[0] for each in recorded], torch.Generator().manual_seed(0)
    shadows = [Shadow(leanadam.Lion, like, lr=1.0, betas=(0.9, beta2), state=state) for state in ("int8", "fp32")]
    along = 0.0
    for left in reversed(range(round(4 / (1 - beta2)) + MEASURED_STEPS)):
        first, second = torch.randint(BATCHES, (2,), generator=generator).tolist()
        grads = [each[first] + each[second] for each in recorded]
        for shadow in shadows:
            shadow.step(grads)
        if left <= MEASURED_STEPS:
            coded, exact = (shadow.update() for shadow in shadows)
        if left < MEASURED_STEPS:
            along += float(coded @ exact / (exact @ exact)) / MEASURED_STEPS
    return along


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's validation split")
    recorded = record_gradients(parser.parse_args().text.read_text(encoding="utf-8-sig"))
    report("lion_gain", [{"beta2": each, "gain": gain(recorded, each)} for each in (0.99, 0.995, 0.998, 0.999)])


if __name__ == "__main__":
    main()
