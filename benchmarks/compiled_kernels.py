"""Compiles the Triton kernels for NVIDIA's sm_80 and sm_90 and AMD's gfx942, with no GPU, and reads the machine code.

It fails if a kernel spills registers, uses fp64 on a tensor, moves aligned data in narrow accesses, or is over budget.
"""

from __future__ import annotations

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.results import report, table
from leanadam.backends.triton import factor_sums, norms, scalars
from leanadam.backends.triton.families import Family, kernel_of
from leanadam.backends.triton.formats.lossless.launch import MEASURE_OLD_PAGES
from leanadam.backends.triton.kernels import Kernel
from leanadam.backends.triton.tiles import IN_THREAD
from leanadam.formats import FORMATS, states_for
from leanadam.formats.buffers import Buffers, Factored
from leanadam.formats.coding import Coding
from leanadam.formats.factor_sums import PATCH_COLUMNS, PATCH_ROWS
from leanadam.rules import RULES
from leanadam.weights import WEIGHT_MODES

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}

_POINTERS = {"scalars": "*fp32", "totals": "*fp32", "sums": "*fp32", "numbers": "*fp64", "skipped": "*i32"}
_POINTERS |= {"roots": "*fp32", "parts": "*fp32"}
"""The types of the kernels' arguments that don't point to int64."""


def _buffers(rule: str) -> Buffers:
    return (Factored(),) if rule == "adam_factored" else RULES[rule].buffers


class Step(NamedTuple):
    """A choice of the step's kernel."""

    state: str
    dtype: torch.dtype = torch.bfloat16
    weights: str = "stochastic"
    aligned: bool = True
    every_buffer: bool = False
    """With the rule's optional ones, such as AMSGrad's."""
    block_size: int | None = None
    rule: str = "adam"

    @property
    def family(self) -> Family:
        rule, mode = RULES[self.rule], WEIGHT_MODES[self.weights].serving(self.dtype)
        buffers = tuple(buffer for buffer in _buffers(self.rule) if self.every_buffer or buffer.option is None)
        state = states_for(buffers[0])[self.state]
        return Family(rule, Coding(state, mode, state.block_size(self.block_size), buffers), self.dtype, self.dtype)

    def __str__(self) -> str:
        coding = self.family.coding
        name = f"{self.rule}, {self.state} in {coding.block_size}s, {self.dtype} {coding.weights.name}"
        return name + ", every buffer" * self.every_buffer + ", unaligned" * (not self.aligned)


BUDGETS = {
    Step(state, dtype, aligned=aligned): (instructions, 64) if aligned else (150, 255)
    for state, instructions in (("int8", 90), ("int4", 95))
    for dtype in (torch.bfloat16, torch.float32)
    for aligned in (True, False)
}
"""On sm_90: instructions for an element, and registers. An H100 issues about 112 while it moves int8's 10 bytes."""

FACTORED = [Step("int4", dtype, rule="adam_factored") for dtype in (torch.bfloat16, torch.float32)]
"""With the sums that come before it, each must take no more instructions than int8's step."""

_PUBLISHED = ("kernel", "instructions an element", "of them for sums", "registers")

_WEIGHTS = [
    *((torch.bfloat16, name) for name in WEIGHT_MODES),
    *((torch.float16, name) for name in ("nearest", "stochastic", "kahan")),
    (torch.float32, "nearest"),
]


def steps(target: str, extent: str) -> list[Step]:
    """A sample has each format and each kind of weight once, and the hardest cases."""
    chosen = [*BUDGETS, *FACTORED] if target == "sm_90" else [Step("int8"), Step("int4")]
    if extent != "few":
        chosen += [Step("lossless_bf16")] * (target == "gfx942")
        chosen += (Step(state, *weights) for state, weights in zip(itertools.cycle(FORMATS), _WEIGHTS))
        chosen += (Step("int4", torch.float32, "nearest", aligned, True, 2048) for aligned in (True, False))
        chosen += Step("int8", rule="lion"), FACTORED[0], FACTORED[0]._replace(aligned=False)
    if extent == "every":
        for rule in (rule for rule in RULES.values() if rule.name == rule.kernel):
            states = states_for(_buffers(rule.name)[0])
            choices = itertools.product(states, _WEIGHTS, (True, False), (True, False))
            chosen += (
                Step(state, *weights, aligned, buffers, rule=rule.name) for state, weights, aligned, buffers in choices
            )
        chosen += (Step("int8", block_size=size) for size in (32, 96, 512, 2048))
    return list(dict.fromkeys(chosen))


def other_kernels() -> Iterator[tuple[str, Kernel]]:
    yield "lengths of chunks", MEASURE_OLD_PAGES
    yield "sums", norms.SUM_PARTS[torch.bfloat16]
    yield "totals", norms.ADD_UP
    yield "sums of factors", factor_sums.kernel_of(torch.bfloat16, True)
    yield "scalars", scalars.kernel_of(RULES["rms_scaled"])


def compile_for(kernel: Kernel, target: GPUTarget) -> Any:
    """As a launch would."""
    signature = {
        name: "constexpr" if name in kernel.constants else _POINTERS.get(name, "*i64")
        for name in kernel.function.arg_names
    }
    aligned = [
        each for each in kernel.function.params if not (each.is_constexpr or each.do_not_specialize_on_alignment)
    ]
    source = ASTSource(
        kernel.function, signature, dict(kernel.constants), {(each.num,): [["tt.divisibility", 16]] for each in aligned}
    )
    return triton.compile(source, target, kernel.options(target.backend))


def examine(kernel: Kernel, target: GPUTarget) -> tuple[dict[str, Any], str]:
    """What the machine code has, and its text."""
    compiled = compile_for(kernel, target)
    if target.backend == "hip":
        code = compiled.asm["amdgcn"]
        registers, spilled = (int(re.findall(rf"; {key}: (\d+)", code)[0]) for key in ("NumVgprs", "ScratchSize"))
        patterns = r"\bv_\w*f64", r"global_load_dwordx4", r"global_store_dwordx4"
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
        patterns = r"\bD(?:ADD|MUL|FMA|SETP)\b|\.F64\b", r"LDG\S*\.128", r"STG\S*\.128"
    counts = dict(
        zip(("fp64", "wide loads", "wide stores"), (len(re.findall(each, code)) for each in patterns), strict=True)
    )
    return {"registers": registers, "spilled": spilled} | counts, code


def instructions_for_a_tile(sass: str) -> int:
    """That a thread issues on the shortest way round the loop that passes every store.

    That way leaves out the branches for L2 decay and for a block whose values don't fit its grid.
    """
    code = _instructions(sass)
    stores = [place for place, text in enumerate(code) if "STG" in text]
    return sum(_distance(code, start, stop) for start, stop in itertools.pairwise([stores[-1], *stores]))


def instructions_for_sums(dtype: torch.dtype) -> float:
    """For an element, on sm_90, round the loop over patches that have no outlier. Adding up the parts takes under 1."""
    _, sass = examine(factor_sums.kernel_of(dtype, True), TARGETS["sm_90"])
    code = _instructions(sass)
    load = next(place for place, text in enumerate(code) if re.search(r"LDG\S*\.128", text))
    return _distance(code, load, load) / (PATCH_ROWS * PATCH_COLUMNS / 32)


def _instructions(sass: str) -> list[str]:
    return re.findall(r"(?m)^\s+/\*\w{4,}\*/\s+(.*?)\s*;", sass)


def _distance(code: Sequence[str], start: int, stop: int) -> int:
    distances, queue = {start: 0}, [start]
    for place in queue:
        jump = re.search(r"BRA.*0x(\w+)$", text := code[place])
        falls_through = text.startswith("@") or ("," in text if jump else text != "EXIT")
        for following in ([int(jump[1], 16) // 16] if jump else []) + [place + 1] * falls_through:
            if following == stop:
                return distances[place] + 1
            if following not in distances:
                distances[following] = distances[place] + 1
                queue.append(following)
    raise ValueError("a store lies outside the loop")


def _wide_accesses(step: Step) -> tuple[int, int]:
    """The 128-bit loads and stores that a thread needs for the widest of its tensors."""
    own = [
        spec.width * spec.dtype.itemsize for spec in step.family.coding.specs if not (spec.per_block or spec.is_shared)
    ]
    stored, widest = [step.dtype.itemsize, *own], max(step.dtype.itemsize, *own)
    each = IN_THREAD.value * widest // 16 * step.aligned
    return [*stored, step.dtype.itemsize].count(widest) * each, stored.count(widest) * each


def rows_for(name: str, extent: str) -> Iterator[tuple[dict[str, Any], bool]]:
    """With whether each is at fault."""
    target, counts = TARGETS[name], dict[Step, float]()
    for step in steps(name, extent):
        row, code = examine(kernel_of(step.family, step.aligned, target.warp_size), target)
        loads, stores = _wide_accesses(step)
        is_faulty = row["spilled"] or row["fp64"] or row["wide loads"] < loads or row["wide stores"] < stores
        if name == "sm_90" and step in BUDGETS:
            row["instructions an element"] = counts[step] = instructions_for_a_tile(code) / IN_THREAD.value
            is_faulty |= row["instructions an element"] > BUDGETS[step][0] or row["registers"] > BUDGETS[step][1]
        if name == "sm_90" and step in FACTORED:
            row["of them for sums"] = instructions_for_sums(step.dtype)
            row["instructions an element"] = instructions_for_a_tile(code) / IN_THREAD.value + row["of them for sums"]
            is_faulty |= row["instructions an element"] > counts[Step("int8", step.dtype)]
        yield {"kernel": str(step), "target": name, **row}, is_faulty
    for label, kernel in other_kernels():
        row, _ = examine(kernel, target)
        is_faulty = (
            row["spilled"] or (row["fp64"] and label != "scalars") or (label == "sums" and not row["wide loads"])
        )
        yield {"kernel": label, "target": name, **row}, is_faulty


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extent", choices=("few", "sample", "every"), default="sample", help="every: half an hour")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--keep", action="store_true", help="record sm_90's counts of instructions, to be published")
    args = parser.parse_args()
    found = [each for name in args.targets for each in rows_for(name, args.extent)]
    print(table([row for row, _ in found]))
    counted = [{key: row.get(key, "") for key in _PUBLISHED} for row, _ in found if "instructions an element" in row]
    if args.keep and counted:
        report("compiled_kernels", counted)
    print(f"{len(found)} compilations, with at most {max(row['registers'] for row, _ in found)} registers.")
    sys.exit("\n".join(str(row) for row, is_faulty in found if is_faulty) or None)


if __name__ == "__main__":
    main()
