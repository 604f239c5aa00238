"""Text files as tokens, in three parts that share no passage."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

_HELD_OUT_SHARE, _MOST_HELD_OUT_LINES = 0.05, 10_000
_LINES_AT_ONCE = 20_000  # the tokenizer keeps about 100 bytes for each token of a batch


class Tokens(NamedTuple):
    training: torch.Tensor
    tuning: torch.Tensor
    """Rates are chosen by their loss on this."""
    held_out: torch.Tensor

    def digest(self) -> str:
        return hashlib.sha256(torch.cat(self).numpy().tobytes()).hexdigest()[:16]


def read_tokens(paths: Sequence[Path], vocabulary: int) -> Tokens:
    """The last two twentieths of each file are for tuning and held out. The byte-pair code is learnt on the rest."""
    from tokenizers import ByteLevelBPETokenizer

    parts: tuple[list[str], ...] = [], [], []
    for path in paths:
        try:
            lines = [line + "\n" for line in path.expanduser().read_text("utf-8-sig").splitlines() if line.strip()]
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from error
        if not (count := min(int(_HELD_OUT_SHARE * len(lines)), _MOST_HELD_OUT_LINES)):
            raise ValueError(f"{path} has {len(lines)} lines of text, too few to hold a twentieth of them out")
        for part, own in zip(parts, (lines[: -2 * count], lines[-2 * count : -count], lines[-count:]), strict=True):
            part += own
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(parts[0], vocabulary, show_progress=False)

    def encoded(lines: list[str]) -> torch.Tensor:
        batches = (
            tokenizer.encode_batch(lines[at : at + _LINES_AT_ONCE]) for at in range(0, len(lines), _LINES_AT_ONCE)
        )
        ids = ([token for line in batch for token in line.ids] for batch in batches)
        return torch.cat([torch.tensor(each, dtype=torch.int32) for each in ids])

    return Tokens(*map(encoded, parts))
