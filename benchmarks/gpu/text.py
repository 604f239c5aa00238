"""The text that the timed and the checked training loops learn."""

from __future__ import annotations

import torch

from corpus import read_text


def read_batches(count: int, batch: int, sequence: int) -> torch.Tensor:
    """Passages of Python's reference manual, whose bytes are the tokens. Each has one more than `sequence`."""
    passages = torch.tensor(list(read_text(None).encode())).unfold(0, sequence + 1, sequence)
    return passages[torch.randint(len(passages), (count, batch), generator=torch.Generator().manual_seed(0))]
