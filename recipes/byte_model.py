"""A small language model over bytes, for the recipes that need nothing but torch."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn

from corpus import read_text

SEQUENCE, WIDTH = 64, 128


class ByteModel(nn.Module):
    def __init__(self, depth: int = 2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(SEQUENCE, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, rows: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        hidden = self.tokens(rows[:, :-1]) + self.positions(torch.arange(SEQUENCE, device=rows.device))
        mask = torch.ones(SEQUENCE, SEQUENCE, dtype=torch.bool, device=rows.device).triu(1)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1).float(), rows[:, 1:].flatten())


def read_rows(path: Path | None) -> Tensor:
    data = torch.tensor(list(read_text(path).encode()))
    if len(data) <= SEQUENCE:
        raise SystemExit(f"The text has {len(data)} bytes, and at least {SEQUENCE + 1} are needed.")
    return data.unfold(0, SEQUENCE + 1, SEQUENCE)


def batch_at(step: int, rows: Tensor, size: int = 12) -> Tensor:
    """The same in every run, so that one that resumes sees what an unbroken one would."""
    return rows[torch.randint(len(rows), (size,), generator=torch.Generator().manual_seed(step))]
