"""Which of an optimizer's parameters are a model's token embeddings and its head, to go by their shapes.

Shapes are all that a list of parameters, a plan and a checkpoint have in common, so each comes to the same verdict.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from leanadam.formats.factors import row_dims_of

_MOST = 3  # an encoder's embedding, a decoder's and the head. More of one height are layers


def vocabulary_matrices(shapes: Mapping[int, Sequence[int]]) -> frozenset[int]:
    """The keys of the few matrices that have more rows than any other matrix has rows or columns."""
    matrices = {key: shape for key, shape in shapes.items() if len(shape) == 2 and row_dims_of(tuple(shape))}
    height = max((rows for rows, _ in matrices.values()), default=0)
    tallest = frozenset(key for key, (rows, _) in matrices.items() if rows == height)
    stand_out = all(columns < height for _, columns in matrices.values())
    return tallest if stand_out and len(tallest) <= min(_MOST, len(matrices) - 1) else frozenset()
