"""The two layers of `bitsandbytes.nn` that concern the optimizer: embeddings that ask for 32-bit state."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from leanadam_bnb.optim import GlobalOptimManager

__all__ = ["Embedding", "StableEmbedding"]


class _WideStateEmbedding(torch.nn.Embedding):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        GlobalOptimManager.get_instance().register_module_override(self, "weight", {"optim_bits": 32})

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.weight)
        self._fill_padding_idx_with_zero()


class Embedding(_WideStateEmbedding):
    """`torch.nn.Embedding`, with its arguments, but with Xavier-uniform weights and 32-bit optimizer state."""


class StableEmbedding(_WideStateEmbedding):
    """`Embedding` and then a layer norm, which is taken in the default dtype (Dettmers et al., 2022)."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.norm = torch.nn.LayerNorm(self.embedding_dim, device=self.weight.device)

    def forward(self, input: Tensor) -> Tensor:
        normed: Tensor = self.norm(super().forward(input).to(torch.get_default_dtype()))
        return normed.to(self.weight.dtype)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"leanadam_bnb.nn has only the embeddings, and no {name}: import that from bitsandbytes.nn.")
