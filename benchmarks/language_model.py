"""The small language model that the fidelity and memory benchmarks train, and its data."""

from __future__ import annotations

import collections
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

VOCABULARY, BATCH, SEQUENCE = 2048, 8, 64


def read_words(path: Path | None, vocabulary_of: Path | None = None) -> torch.Tensor:
    """The text as ids of the commonest words, and 0 for the rest. With no path, Python's reference manual."""

    def words_in(file: Path | None) -> list[str]:
        return (file.read_text(encoding="utf-8-sig") if file else "\n".join(topics.values())).split()

    commonest = collections.Counter(words_in(vocabulary_of or path)).most_common(VOCABULARY - 1)
    ids = {word: rank for rank, (word, _) in enumerate(commonest, 1)}
    return torch.tensor([ids.get(word, 0) for word in words_in(path)])


def make_model(seed: int, width: int = 128, vocabulary: int = VOCABULARY) -> Any:
    """One GPT-2 layer. The embedding is untied, so that its rows get rare gradients."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=vocabulary,
        n_positions=SEQUENCE,
        n_embd=width,
        n_layer=1,
        n_head=4,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config)


def backward(
    model: Any, ids: torch.Tensor, generator: torch.Generator, sequence: int = SEQUENCE, batch: int = BATCH
) -> None:
    """Leaves the gradients of one random batch."""
    rows = ids[torch.randint(len(ids) - sequence, (batch, 1), generator=generator) + torch.arange(sequence)]
    model.zero_grad()
    model(rows, labels=rows).loss.backward()
