"""The formats' device functions, by the format's id. A tile's addresses are those of its declared tensors, in order.

Moments come and go as `(exp_avg, exp_avg_sq, largest)`. Without AMSGrad the last is `exp_avg_sq` again.
"""

import triton
import triton.language as tl

from leanadam.backends.triton.formats import blocks, dense, lossless
from leanadam.formats import FORMATS

FP32, BF16, LOSSLESS, LOSSLESS_BF16 = (
    tl.constexpr(min(FORMATS[name].ids.values())) for name in ("fp32", "bf16", "lossless", "lossless_bf16")
)


@triton.jit
def decode(tile: tl.tuple, noise: tl.tensor, FORMAT: tl.constexpr, AMSGRAD: tl.constexpr) -> tl.tuple:
    if FORMAT == FP32 or FORMAT == BF16:
        moments = dense.decode(tile, tl.float32 if FORMAT == FP32 else tl.bfloat16, AMSGRAD)
    elif FORMAT == LOSSLESS or FORMAT == LOSSLESS_BF16:
        moments = lossless.decode(tile, FORMAT == LOSSLESS, AMSGRAD)
    else:
        moments = blocks.decode(tile, noise, FORMAT, AMSGRAD)
    return moments


@triton.jit
def encode(tile: tl.tuple, moments: tl.tuple, noise: tl.tuple, FORMAT: tl.constexpr, AMSGRAD: tl.constexpr) -> None:
    """`noise` is for the first moment and for the second."""
    if FORMAT == FP32 or FORMAT == BF16:
        dense.encode(tile, moments, noise, tl.float32 if FORMAT == FP32 else tl.bfloat16, AMSGRAD)
    elif FORMAT == LOSSLESS or FORMAT == LOSSLESS_BF16:
        lossless.encode(tile, moments, noise, FORMAT == LOSSLESS, AMSGRAD)
    else:
        blocks.encode(tile, moments, noise, FORMAT, AMSGRAD)
