"""What a parameter's state can start from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from leanadam.rules import Moments
from leanadam.stored import Stored
from leanadam.weights import WeightMode


class Decodable(NamedTuple):
    """State that no kernel of ours can step as it lies, and that is decoded a range of elements at a time."""

    moments: Callable[[int, int], Moments]
    amsgrad: bool
    weights: WeightMode
    tensors: Mapping[str, Any]
    """Those of the weight mode."""
    stream: int
    step: int


Source = Stored | Decodable
