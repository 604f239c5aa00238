"""Trains a language model in Lightning with `AdamWSwap`, whose state rests on the host, and the swap callback."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import lightning
import torch

import leanadam_lightning
from byte_model import ByteModel, read_rows


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = ByteModel()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self.model(batch[0])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Any:
        return leanadam_lightning.configure_optimizers(self, "adamw_swap", lr=3e-3, warmup_ratio=0.1, schedule="cosine")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file (default: Python's reference manual)")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    lightning.seed_everything(0, verbose=False)
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(read_rows(args.text)), batch_size=8, shuffle=True)
    trainer = lightning.Trainer(
        max_steps=args.steps,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        callbacks=[leanadam_lightning.SwapScheduler()],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(LanguageModel(), data)
    print(f"Loss after {trainer.global_step} steps: {trainer.callback_metrics['loss']:.3f}")
    optimizer: Any = trainer.optimizers[0]
    print(optimizer.memory())


if __name__ == "__main__":
    main()
