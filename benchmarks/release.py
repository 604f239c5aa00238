"""Peak resident memory while fine-tuning SmolLM2-135M on the CPU, with gradients released and with fp32 AdamW.

Each runs in a process of its own, on Linux. Bytes for each parameter leave out the process's size before the model was
loaded, the activations, which are what the forward pass adds, and twice the largest gradient.
"""

from __future__ import annotations

import argparse
import multiprocessing
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import leanadam
from benchmarks.contenders import TORCH
from benchmarks.memory import peak_growth, resident
from benchmarks.results import report

_TOKENS, _STEPS = 16, 4


def measure(name: str, is_lean: bool, sparse: bool = False) -> dict[str, Any]:
    dtype, text = torch.bfloat16 if is_lean else torch.float32, topics["assignment"]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")["input_ids"][:, :_TOKENS]

    def optimizer_for(model: Any) -> torch.optim.Optimizer:
        lean = leanadam.AdamW(model.parameters(), 1e-4, state="int4", gradients="release") if is_lean else None
        return lean or TORCH(model.parameters(), lr=1e-4)

    # The libraries' code is loaded first, by a step of a model of one layer.
    config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=1)
    small = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    optimizer = optimizer_for(small)
    small(ids, labels=ids).loss.backward()
    optimizer.step()
    del small, optimizer
    before = resident()

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).train()
    model.get_input_embeddings().sparse = sparse  # tied to the head, so the sum of the two gradients is dense
    optimizer, peaks, losses = optimizer_for(model), [], []
    for _ in range(_STEPS):
        activations = -resident()
        losses.append(model(ids, labels=ids).loss)
        activations += resident()
        peaks.append(resident() + peak_growth(losses[-1].backward))
        optimizer.step()
        optimizer.zero_grad()
    count, largest = model.num_parameters(), max(param.nbytes for param in model.parameters())
    return {
        "optimizer": "bf16 weights, int4, release" + ", sparse lookup" * sparse if is_lean else "fp32 AdamW",
        "peak MB": max(peaks) / 1e6,
        "before the model, MB": before / 1e6,
        "activations, MB": activations / 1e6,
        "largest gradient, MB": largest / 1e6,
        "bytes each": (max(peaks) - before - activations - 2 * largest) / count,
        "loss": [losses[0].item(), losses[-1].item()],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        report("release", pool.starmap(measure, [(name, True), (name, True, True), (name, False)], chunksize=1))


if __name__ == "__main__":
    main()
