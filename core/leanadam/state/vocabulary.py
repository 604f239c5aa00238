"""Which of an optimizer's parameters are a model's token embeddings and its head, to go by their shapes.

Shapes are all that a list of parameters, a plan and a checkpoint have in common, so each comes to the same verdict.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from leanadam.formats.factors import row_dims_of

_MOST = 3  # an encoder's embedding, a decoder's and the head. Any more are layers


def vocabulary_matrices(shapes: Mapping[int, Sequence[int]]) -> frozenset[int]:
    """The keys of the few matrices that have more rows than all the rest, and than any matrix has columns.

    They need not be of one height: a head may be padded, and two languages have two vocabularies.
    """
    matrices = {key: shape for key, shape in shapes.items() if len(shape) == 2 and row_dims_of(tuple(shape))}
    heights = sorted((rows for rows, _ in matrices.values()), reverse=True)[: _MOST + 1]
    bar = max([*heights[-1:], *(columns for _, columns in matrices.values())], default=0)
    return frozenset(key for key, (rows, _) in matrices.items() if rows > bar)
