"""The two layers of `bitsandbytes.nn` that concern the optimizer: embeddings that ask for 32-bit state."""

from __future__ import annotations

import importlib.util
from typing import Any, ClassVar

import torch
from torch import Tensor

from leanadam_bnb.optim import GlobalOptimManager

__all__ = ["Embedding", "StableEmbedding"]


class _WideStateEmbedding(torch.nn.Embedding):
    _IS_NORMED: ClassVar[bool] = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        lookup = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *lookup, _weight, device=device, dtype=dtype)
        if self._IS_NORMED:
            self.norm = torch.nn.LayerNorm(embedding_dim, device=device)
        GlobalOptimManager.get_instance().register_module_override(self, "weight", {"optim_bits": 32})

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.weight)
        self._fill_padding_idx_with_zero()


class Embedding(_WideStateEmbedding):
    """`torch.nn.Embedding` with Xavier-uniform weights and 32-bit optimizer state."""


class StableEmbedding(_WideStateEmbedding):
    """`Embedding` and then a layer norm, which is taken in the default dtype (Dettmers et al., 2022)."""

    _IS_NORMED = True

    def forward(self, input: Tensor) -> Tensor:
        normed: Tensor = self.norm(super().forward(input).to(torch.get_default_dtype()))
        return normed.to(self.weight.dtype)


def __getattr__(name: str) -> Any:
    """The other layers, such as QLoRA's `Linear4bit`, are bitsandbytes' own."""
    if name.startswith("_") or not importlib.util.find_spec("bitsandbytes"):
        raise AttributeError(f"leanadam_bnb.nn has only the embeddings: {name} would have to come from bitsandbytes.")
    return getattr(importlib.import_module("bitsandbytes.nn"), name)
