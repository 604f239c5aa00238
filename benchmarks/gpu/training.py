"""A whole training loop, with its speed and peak memory. The offload modes are measured by the same loop."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import llama
from benchmarks.gpu import checkout, optimizers
from benchmarks.gpu.machine import Machine, seconds_of
from benchmarks.gpu.text import read_batches
from benchmarks.results import summary


def measure(machine: Machine, model: str, optimizer: str) -> Iterator[dict[str, Any]]:
    contender, size = optimizers.find(optimizer, machine), llama.SIZES[model]
    warm_up, steps, batch, sequence = (2, 12 if model == "1B" else 4, 2, 2048) if machine.is_real else (1, 1, 2, 16)
    network = llama.Llama(size if machine.is_real else llama.toy(size)).filled(contender.dtype, machine.device)
    batches = read_batches(warm_up + steps, batch, sequence).to(machine.device)

    is_ours, options = contender.package == "leanadam", dict[str, Any](lr=2e-5)
    if is_ours and contender.options.get("gradients") != "release":
        options["max_grad_norm"] = 1.0
    if contender.options.get("placement") == "disk":  # not the temporary folder, which may be in memory
        options["offload_dir"] = checkout.WORK / "offload"
    built = contender.build(network.parameters(), machine, **options)
    losses = []

    def step(rows: torch.Tensor) -> None:
        with torch.autocast(machine.device, torch.bfloat16, enabled=contender.dtype == torch.float32):
            loss = network(rows)
        loss.backward()
        losses.append(loss.detach())
        if not is_ours:
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        built.step()
        built.zero_grad()

    first, *_ = [seconds_of(functools.partial(step, rows)) for rows in batches[:warm_up]]
    contender.check_backend(built, machine)
    torch.cuda.reset_peak_memory_stats()
    seconds = [seconds_of(functools.partial(step, rows)) for rows in batches[warm_up:]]
    yield {
        "tokens a second": summary([batch * sequence / each for each in seconds]),
        "step s": statistics.median(seconds),
        "first step s": first,
        "peak GB": torch.cuda.max_memory_allocated() / 1e9,
        "host GB": built.memory().host_bytes / 1e9 if is_ours else 0.0,
        "loss": f"{losses[0].item():.3f} to {losses[-1].item():.3f}",
    }
    if not all(math.isfinite(loss.item()) for loss in losses):
        raise AssertionError("the loss is not finite")
