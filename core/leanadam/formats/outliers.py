"""Keeps one huge gradient element from harming the other elements of its block.

A block's grid hangs from its greatest value. If that leaps far above the rest, they fall off the grid, and stay off for
the thousands of steps that it takes to decay. So a step holds a block's few greatest values to a cap. A value that
stays large raises the cap at every step, and soon gets in whole.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from leanadam.formats.blocks import LEAST_PEAK

MOST_OUTLIERS = 3
"""In one block. Where more values leap at once, it is the block's gradient that has grown."""
GREATEST_LEAP = 256.0


def outlier_cap(magnitudes: Tensor, old_peak: Tensor) -> Tensor:
    """A column with each block's cap. `magnitudes` are finite, and zeros among them don't count."""
    if (missing := MOST_OUTLIERS + 1 - magnitudes.shape[1]) > 0:
        magnitudes = pad(magnitudes, (0, missing))
    ordinary = magnitudes.topk(MOST_OUTLIERS + 1).values[:, -1:]
    cap = torch.maximum(old_peak, ordinary).clamp(min=LEAST_PEAK) * GREATEST_LEAP
    return cap.masked_fill(ordinary == 0, torch.inf)
