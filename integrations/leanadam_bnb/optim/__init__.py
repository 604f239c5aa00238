"""The Adam, AdamW and Lion classes of `bitsandbytes.optim`, with their signatures, defaults and maths."""

from typing import NoReturn

from leanadam_bnb.optim.adam import Adam, Adam8bit, Adam32bit, PagedAdam, PagedAdam8bit, PagedAdam32bit
from leanadam_bnb.optim.adamw import AdamW, AdamW8bit, AdamW32bit, PagedAdamW, PagedAdamW8bit, PagedAdamW32bit
from leanadam_bnb.optim.lion import Lion, Lion8bit, Lion32bit, PagedLion, PagedLion8bit, PagedLion32bit
from leanadam_bnb.optim.overrides import GlobalOptimManager

__all__ = [
    "Adam",
    "Adam8bit",
    "Adam32bit",
    "AdamW",
    "AdamW8bit",
    "AdamW32bit",
    "GlobalOptimManager",
    "Lion",
    "Lion8bit",
    "Lion32bit",
    "PagedAdam",
    "PagedAdam8bit",
    "PagedAdam32bit",
    "PagedAdamW",
    "PagedAdamW8bit",
    "PagedAdamW32bit",
    "PagedLion",
    "PagedLion8bit",
    "PagedLion32bit",
]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"leanadam_bnb.optim has only Adam, AdamW and Lion in their forms, and no {name}: import that from "
        "bitsandbytes.optim."
    )
