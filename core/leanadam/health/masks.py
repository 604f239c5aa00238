"""Finds factored matrices whose gradients fall in scattered elements, as under a pruning mask."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping

from leanadam.state.source import Source

_MATRICES, _ROWS = 16, 8  # that one report decodes
_FEWEST_STEPS = 10  # a few small batches can leave chance zeros
_LEAST_SHARE = 0.7


def advise_on_masks(factored: Mapping[str, Source]) -> Iterator[str]:
    """By the parameters' names. Reports at other steps look at other matrices."""
    names = [name for name, source in factored.items() if source.stored and source.step >= _FEWEST_STEPS]
    choice = random.Random(max((source.step for source in factored.values()), default=0))
    shares = {name: _trained_share(factored[name]) for name in choice.sample(names, min(len(names), _MATRICES))}
    if scattered := [name for name in names if shares.get(name, 1) < _LEAST_SHARE]:
        yield (
            f"The gradients of {scattered[0]} fall in scattered elements, as under a mask, so its factored second "
            "moment makes their steps too long. Put such matrices in state_overrides, or use AdamW4bit."
        )


def _trained_share(source: Source) -> float:
    """Of the elements whose row and column are trained. Whole rows and columns of zeros do the factors no harm."""
    assert source.stored is not None
    layout = source.stored.layout
    if not layout.size:
        return 1
    trained = (source.moments(0, min(_ROWS, layout.height) * layout.columns)[0] != 0).view(-1, layout.columns).cpu()
    return int(trained.sum()) / spanned if (spanned := int(trained.any(0).sum() * trained.any(1).sum())) else 1
