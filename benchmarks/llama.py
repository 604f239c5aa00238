"""Llama (Touvron et al., 2023) in plain torch, with random weights."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Size(NamedTuple):
    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    tied: bool


SIZES = {"1B": Size(128256, 2048, 8192, 16, 32, 8, True), "8B": Size(128256, 4096, 14336, 32, 32, 8, False)}
"""Llama 3.2 1B's and Llama 3 8B's."""


def toy(size: Size) -> Size:
    return Size(256, 64, 128, 1, 4, 2, size.tied)


class Layer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.head_size, width = size.width // size.heads, size.width
        self.attention_norm, self.feed_forward_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.query, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, size.key_heads * self.head_size, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, size.inner, bias=False) for _ in range(2))
        self.down = nn.Linear(size.inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.attention_norm(hidden)
        query, key, value = (
            each(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(
            _rotated(query), _rotated(key), value, is_causal=True, enable_gqa=True
        )
        hidden = hidden + self.output(mixed.transpose(1, 2).flatten(2))
        normed = self.feed_forward_norm(hidden)
        result: Tensor = hidden + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return result


def _rotated(heads: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    positions, channels = (torch.arange(length, device=heads.device) for length in first.shape[-2:])
    angles = positions[:, None] * 5e5 ** (-channels / len(channels))
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Llama(nn.Module):
    """It is made without storage: `filled` gives it weights. `recomputes` is activation checkpointing."""

    def __init__(self, size: Size, recomputes: bool = True) -> None:
        super().__init__()
        self.recomputes = recomputes
        with torch.device("meta"):
            self.tokens, self.norm = nn.Embedding(size.vocabulary, size.width), nn.RMSNorm(size.width, 1e-5)
            self.layers = nn.ModuleList(Layer(size) for _ in range(size.layers))
            self.head = None if size.tied else nn.Linear(size.width, size.vocabulary, bias=False)

    def filled(self, dtype: torch.dtype, device: str, seed: int = 0) -> Llama:
        torch.manual_seed(seed)
        for param in self.to(dtype).to_empty(device=device).parameters():
            _ = nn.init.ones_(param) if param.dim() == 1 else nn.init.normal_(param, std=0.02)
        return self

    def forward(self, rows: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        hidden = self.tokens(rows[:, :-1])
        for layer in self.layers:
            hidden = checkpoint(layer, hidden, use_reentrant=False) if self.recomputes else layer(hidden)
        logits = functional.linear(self.norm(hidden), (self.head or self.tokens).weight)
        return functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())
