"""Compiles the Triton kernels for NVIDIA's sm_80 and sm_90 and AMD's gfx942, with no GPU, and reads the machine code.

It fails if a kernel spills registers, uses fp64, or moves aligned weights or gradients in less than 128 bits.
"""

from __future__ import annotations

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.results import report
from leanadam.backends.triton import norms, paged_work, work
from leanadam.backends.triton.launch import Kernel
from leanadam.formats import FORMATS
from leanadam.formats.coding import Coding
from leanadam.rules import RULES
from leanadam.weights import WEIGHT_MODES, WIDE

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_WEIGHTS = [
    (torch.float32, WIDE),
    *((torch.bfloat16, mode) for mode in WEIGHT_MODES.values()),
    *((torch.float16, WEIGHT_MODES[name]) for name in ("nearest", "stochastic", "kahan")),
]


def families(every: bool) -> Iterator[work.Family]:
    """Without `every`, each format and each kind of weight once, and the hardest cases."""
    states, bf16 = FORMATS.values(), [torch.bfloat16, WEIGHT_MODES["stochastic"]]
    choices: list[Any] = [
        *(
            (state, weights, False, None)
            for state, weights in zip(itertools.cycle(states), _WEIGHTS[1:] + _WEIGHTS[:1])
        ),
        *((FORMATS[name], bf16, False, None) for name in ("int8", "int4")),
        (FORMATS["int4"], _WEIGHTS[0], True, 2048),
        (FORMATS["lossless"], _WEIGHTS[3], True, None),
    ]
    if every:
        choices += itertools.product(states, _WEIGHTS, (False, True), [None])
        choices += ((FORMATS["int8"], bf16, True, size) for size in (32, 96, 512, 2048))
    for state, (dtype, mode), amsgrad, block_size in choices:
        for aligned in (True, False) if every or amsgrad or state.name == "int4" else (True,):
            yield work.Family(
                Coding(state, mode, state.block_size(block_size), RULES["adam"].buffers[: 1 + amsgrad]),
                dtype,
                dtype,
                aligned,
            )


def compile_for(kernel: Kernel, target: GPUTarget) -> Any:
    """As a launch would."""
    signature = {"table": "*i64", **dict.fromkeys(kernel.constants, "constexpr")}
    source = ASTSource(kernel.function, signature, dict(kernel.constants), {(0,): [["tt.divisibility", 16]]})
    return triton.compile(source, target, kernel.options(target.warp_size, is_amd=target.backend == "hip"))


def examine(kernel: Kernel, target: GPUTarget) -> dict[str, Any]:
    compiled = compile_for(kernel, target)
    if target.backend == "hip":
        code = compiled.asm["amdgcn"]
        registers, spilled = (int(re.findall(rf"; {key}: (\d+)", code)[0]) for key in ("NumVgprs", "ScratchSize"))
        patterns = (
            r"\bv_\w*f64",
            r"global_load_dwordx4",
            r"global_store_dwordx4",
            r"(?m)^\s+[sv]_\w+|^\s+(?:global|ds)_",
        )
    else:
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            tool = triton.knobs.nvidia.cuobjdump.path
            usage, code = (
                subprocess.check_output([tool, flag, file.name], text=True, stderr=subprocess.PIPE)
                for flag in ("-res-usage", "-sass")
            )
        registers, spilled = (int(re.findall(rf"{key}:(\d+)", usage)[0]) for key in ("REG", "STACK"))
        patterns = r"\bD(?:ADD|MUL|FMA|SETP)\b|\.F64\b", r"LDG\S*\.128", r"STG\S*\.128", r"(?m)^\s+/\*\w{4}\*/"
    counts = (len(re.findall(pattern, code)) for pattern in patterns)
    return {"registers": registers, "spilled": spilled} | dict(
        zip(("fp64", "wide loads", "wide stores", "instructions"), counts, strict=True)
    )


def kernels_for(target: GPUTarget, every: bool) -> Iterator[tuple[str, Kernel, int, int]]:
    """With the 128-bit loads and stores that each must have at least."""
    for family in families(every):
        plan, kernel = family.plan, work.kernel_of(family, target.warp_size)
        name = f"{plan.format.name}{' AMSGrad' * len(plan.buffers[1:])} in {family.block_size}s, "
        name += f"{family.dtype} {plan.weights.name}"
        vectors = kernel.constants["BLOCKS"] * kernel.constants["VECTORS"] // kernel.threads * family.aligned
        # State that is as wide as the weights must not make up for them.
        wide = sum(not spec.per_block and spec.width * spec.dtype.itemsize * family.vector >= 16 for spec in plan.specs)
        yield name + ", unaligned" * (not family.aligned), kernel, (wide + 2) * vectors, (wide + 1) * vectors
    for (function, measure), kernel in paged_work.KERNELS.items():
        yield function.__name__ + ", measuring" * measure, kernel, 0, 0
    yield "sums", norms.kernel_of(torch.bfloat16, aligned=True), 1, 0
    yield "totals", norms.ADD_UP, 0, 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", action="store_true", help="all combinations, which take a quarter of an hour")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    args = parser.parse_args()
    rows, faults = [], []
    for target in args.targets:
        for name, kernel, loads, stores in kernels_for(TARGETS[target], args.every):
            rows.append(row := {"kernel": name, "target": target, **examine(kernel, TARGETS[target])})
            if row["spilled"] or row["fp64"] or row["wide loads"] < loads or row["wide stores"] < stores:
                faults.append(row)
    report("compiled_kernels", rows, keep=False)
    print(f"{len(rows)} compilations, with at most {max(row['registers'] for row in rows)} registers.")
    sys.exit("\n".join(map(str, faults)) or None)


if __name__ == "__main__":
    main()
