"""The operators that a step may use on Ascend, Apple's GPUs and Intel's, as read from their sources.

Those are torch_npu 2.13, op-plugin and CANN's operators (ops-math and ops-nn) for Atlas A2 and A3, torch 2.13's table
of MPS kernels, and torch-xpu-ops' list of fallbacks, all but torch as of August 2026. MPS and XPU have a kernel for
every operator here. None falls back to the host, and none needs fp64, float8 or `record_stream`.

The dtypes are those that Atlas A2 and A3 compute on their vector cores: CANN sends any other to the card's few general
processors, the AI CPU. On those cards:

- Shifts run on the AI CPU, so leanadam multiplies and floor-divides by powers of two.
- So do sums of 8-bit and 16-bit integers, `masked_fill` and `clamp` of bytes, and indexing by a mask. leanadam uses
  other operators, or int32.
- A cast from int32 to int8 is exact only near zero, so values are brought into range before any narrowing cast.
- Products and floor division of int32 and int64 run on the vector cores. No source says that products wrap, or that
  division is exact. leanadam relies on both, and checks them in its trial step.
"""

import torch

_DTYPES = {
    "b": torch.bool,
    "u": torch.uint8,
    "c": torch.int8,
    "s": torch.int16,
    "i": torch.int32,
    "l": torch.int64,
    "h": torch.float16,
    "B": torch.bfloat16,
    "f": torch.float32,
}
_BY_DTYPES = {
    "bucsilhBf": "empty_like zeros_like full_like new_empty fill zero clone cat scalar_tensor _local_scalar_dense",
    "bucilhBf": "add sub rsub mul eq ne lt repeat equal all any",
    "ucilhBf": "le gt ge where amax amin max floor_divide",
    "cilhBf": "maximum minimum",
    "bcihBf": "masked_fill",
    "cihBf": "constant_pad_nd",
    "bsil": "bitwise_and bitwise_or bitwise_xor",
    "ihBf": "sign",
    "ilhBf": "abs neg clamp sum arange",
    "ucihf": "pow",
    "hBf": "div reciprocal sqrt topk isnan nan_to_num",
    "f": "_foreach_copy",  # which torch turns into a copy for each tensor, where a device has no kernel for it
    "i": "index index_put masked_select",
    "u": "masked_scatter",
}
CHECKED = {name: {_DTYPES[each] for each in dtypes} for dtypes, names in _BY_DTYPES.items() for name in names.split()}


def refuse_unchecked(op, args, kwargs):
    name = op.overloadpacket.__name__.removesuffix("_")
    operands = [each for each in args[name == "where" :][:2] if isinstance(each, torch.Tensor)]
    if name in ("sum", "arange"):
        dtype = kwargs.get("dtype") or (
            operands[0].dtype if operands and operands[0].is_floating_point() else torch.int64
        )
    elif len(operands) == 2 and not name.startswith("masked"):
        dtype = torch.result_type(*operands)
    else:
        dtype = operands[0].dtype if operands else torch.float32
    if dtype not in CHECKED.get(name, ()):
        raise RuntimeError(f"{op} for {dtype} is missing or slow on Ascend, or nobody has checked it: see operators.py")
