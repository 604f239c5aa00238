"""One training run. Its seed decides the first weights and the order of the batches."""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.bf16_products import fast_bf16_products
from benchmarks.evidence.contenders import CONTENDERS
from benchmarks.evidence.text import Tokens
from benchmarks.llama import Llama, Size
from benchmarks.paired import warm_up_and_decay


class Scale(NamedTuple):
    size: Size
    batch: int
    sequence: int
    steps: int
    probe_steps: int
    """Of a run that only tries a rate."""


SCALES = {
    "toy": Scale(Size(512, 64, 128, 1, 2, 2, False), batch=8, sequence=16, steps=10, probe_steps=2),
    "3M": Scale(Size(4096, 192, 384, 3, 3, 3, False), batch=8, sequence=64, steps=3000, probe_steps=600),
    "124M": Scale(Size(25600, 768, 2048, 12, 12, 12, False), batch=32, sequence=1024, steps=3000, probe_steps=600),
}


class Run(NamedTuple):
    optimizer: str
    rate: float
    seed: int | None
    """None for a probe, which has a seed of its own and is judged on the tuning text."""


class Job(NamedTuple):
    scale: Scale
    tokens: Tokens
    device: str

    def describe(self) -> dict[str, Any]:
        """All that a run's result depends on, apart from the code."""
        scale, count = self.scale, len(self.tokens.training)
        if (least := min(map(len, self.tokens))) <= scale.sequence:
            raise ValueError(f"a twentieth of the text has {least} tokens, too few for a sequence of {scale.sequence}")
        return {
            "parameters": sum(each.numel() for each in Llama(scale.size).parameters()),
            **scale._asdict(),
            "size": scale.size._asdict(),
            "training tokens": count,
            "held-out tokens": len(self.tokens.held_out),
            "epochs": round(scale.steps * scale.batch * scale.sequence / count, 2),
            "tokens' digest": self.tokens.digest(),
            "device": torch.cuda.get_device_name(self.device) if self.device != "cpu" else "cpu",
        }

    def train(self, run: Run) -> dict[str, Any]:
        start, seed = time.monotonic(), 1000 if run.seed is None else run.seed
        steps = self.scale.probe_steps if run.seed is None else self.scale.steps
        model = Llama(self.scale.size, recomputes=False).filled(torch.float32, self.device, seed)
        optimizer = CONTENDERS[run.optimizer].build(model, run.rate)
        schedule = warm_up_and_decay(optimizer, steps)
        losses = torch.empty(steps, device=self.device)  # a small tensor kept from each step would fragment the heap
        passages = self._passages(self.tokens.training)
        for step, chosen in enumerate(self._order(len(passages), steps, seed)):
            loss = self._loss(model, passages[chosen])
            loss.backward()
            losses[step] = loss.detach()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            with fast_bf16_products():  # Muon's
                optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return {
            "loss": self._mean_loss(model, self.tokens.tuning if run.seed is None else self.tokens.held_out),
            "training loss by tenth": [round(float(each.mean()), 4) for each in losses.chunk(10)],
            "bytes a parameter": _bytes_of(optimizer) / sum(each.numel() for each in model.parameters()),
            "seconds": round(time.monotonic() - start, 1),
        }

    def _passages(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.unfold(0, self.scale.sequence + 1, self.scale.sequence)

    def _order(self, passages: int, steps: int, seed: int) -> torch.Tensor:
        """No passage comes again until all have come."""
        generator, needed = torch.Generator().manual_seed(seed), steps * self.scale.batch
        epochs = [torch.randperm(passages, generator=generator) for _ in range(math.ceil(needed / passages))]
        return torch.cat(epochs)[:needed].view(steps, -1)

    def _loss(self, model: Llama, rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(torch.device(self.device).type, torch.bfloat16, enabled=self.device != "cpu"):
            loss: torch.Tensor = model(rows.to(self.device, torch.int64))
        return loss

    @torch.no_grad()
    def _mean_loss(self, model: Llama, tokens: torch.Tensor) -> float:
        """Infinite for a run that diverged."""
        passages = self._passages(tokens)
        total = sum(float(self._loss(model, rows)) * len(rows) for rows in passages.split(self.scale.batch))
        return total / len(passages) if math.isfinite(total) else math.inf


def _bytes_of(optimizer: torch.optim.Optimizer) -> int:
    """A tensor that parameters share, such as bitsandbytes' table of levels, counts once."""
    leaves = tree_leaves(optimizer.state_dict()["state"])
    return sum({each.data_ptr(): each.nbytes for each in leaves if isinstance(each, torch.Tensor)}.values())
