"""The combinations that the conformance suite runs, made from the library's own tables."""

import dataclasses
import functools
import importlib.util
import itertools
import os
import random
import tempfile
from unittest import mock

import torch

import leanadam
from leanadam import _native
from leanadam.formats import FORMATS
from leanadam.weights import WEIGHT_MODES

COMPILED_BACKENDS = ("torch", *(f"native:{isa}" for isa in _native.instruction_sets()))
BACKENDS = (*COMPILED_BACKENDS, *["triton"] * bool(importlib.util.find_spec("triton")))
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def build(factory, params, backend="auto", **options):
    """`backend` may name an instruction set, as in "native:avx2"."""
    name, _, isa = backend.partition(":")
    if name == "triton" and "LEANADAM_TEST_DEVICE" not in os.environ:  # also in a process that a test has started
        importlib.import_module("support.emulator").run_on_cpu_tensors()
    with mock.patch.dict(os.environ, LEANADAM_ISA=isa):
        return factory(params, backend=name, **options)


@dataclasses.dataclass(frozen=True)
class Case:
    variant: str
    """A name from the table, and for the general variant a state and a placement, as in "lean_adamw:bf16:disk"."""
    backend: str
    dtype: torch.dtype
    weights: str
    amsgrad: bool
    maximize: bool
    max_grad_norm: float | None
    block_size: int | None

    def __str__(self):
        flags = [name for name in ("amsgrad", "maximize", "max_grad_norm", "block_size") if getattr(self, name)]
        return "-".join([self.variant, self.backend, str(self.dtype).removeprefix("torch."), self.weights, *flags])

    @property
    def sums_in_fp32(self):
        """Then the order of the sum behind a norm shows in its last bit."""
        return self.backend == "triton" and bool(self.max_grad_norm or self.variant == "adamw_scale")

    @property
    def is_lion(self):
        return self.variant.startswith("lean_lion")

    @property
    def is_muon(self):
        return "muon" in self.variant

    @property
    def is_factored(self):
        return self.variant.startswith("adamw_factored")

    def build(self, params, **overrides):
        name, *choices = self.variant.split(":")
        options = {key: value for key, value in vars(self).items() if key not in ("variant", "dtype")}
        options |= dict(zip(("state", "placement"), choices, strict=False))
        options |= {"offload_dir": tempfile.gettempdir()} if "disk" in choices else {}
        lacking = ("eps", "amsgrad") if self.is_lion else ("amsgrad",) if self.is_muon else ()
        options = {key: value for key, value in (options | overrides).items() if key not in lacking}
        if self.is_muon:
            options = {f"adam_{key}" if key in ("betas", "eps") else key: value for key, value in options.items()}
            options["adjust_lr_fn"] = "match_rms_adamw"
        return build(builder(name), params, **options)


def builder(name):
    """A variant's `build`, for tensors of no model. Under Muon the vectors get AdamW, and the order stays."""
    config = leanadam.VARIANTS[name].config()

    def grouped(params, **options):
        runs = itertools.groupby(params, lambda param: "muon" if param.ndim > 1 else "adam")
        return config.build([{"params": list(run), "rule": rule} for rule, run in runs], **options)

    return grouped if config.needs_model() else config.build


_AXES = (
    [
        *(name for name in leanadam.VARIANTS if not name.startswith(("lean_", "muon", "adamw_factored"))),
        *(f"lean_adamw:{state}" for state in FORMATS),
        "lean_adamw:fp32:disk",
        "lean_adamw:int8:disk",
    ],
    BACKENDS,
    DTYPES,
    ("auto", *WEIGHT_MODES),
    (False, True),
    (False, True),
    (None, 0.5),
    (None, 96),
)


# A kernel for every pair is too much to compile. tests/backends/test_triton.py holds each format to the torch backend.
_EMULATED = [
    Case("adam_8bit", "triton", torch.bfloat16, "stochastic", True, False, 0.5, None),
    Case("adamw_4bit", "triton", torch.bfloat16, "exact", False, True, None, 96),
    Case("adamw_fp8", "triton", torch.float32, "auto", False, False, None, None),
    Case("adamw_scale", "triton", torch.float16, "kahan", False, False, None, None),
    Case("adamw_compressed", "triton", torch.bfloat16, "residual", False, False, None, None),
]

# A rule knows nothing of weight modes or placements, so for a second rule each value need only appear once.
_LION = [
    Case("lean_lion:fp32", COMPILED_BACKENDS[-1], torch.float16, "kahan", False, True, None, None),
    Case("lean_lion:fp32:cpu", "torch", torch.bfloat16, "exact", False, False, 0.5, None),
    Case("lean_lion:bf16:swap", COMPILED_BACKENDS[1], torch.bfloat16, "residual", False, False, None, None),
    Case("lean_lion:int8", COMPILED_BACKENDS[1], torch.float32, "auto", False, False, 0.5, None),
    Case("lean_lion:int8:disk", COMPILED_BACKENDS[-1], torch.bfloat16, "nearest", False, True, None, 96),
    Case("lean_lion:int8", "triton", torch.bfloat16, "stochastic", False, False, None, None),
]
_MUON = [
    Case("lean_muon:fp32", COMPILED_BACKENDS[-1], torch.float16, "kahan", False, True, None, None),
    Case("lean_muon:bf16:cpu", "torch", torch.bfloat16, "exact", False, False, 0.5, None),
    Case("lean_muon:int8:disk", COMPILED_BACKENDS[1], torch.bfloat16, "residual", False, False, None, 96),
    Case("muon_8bit", COMPILED_BACKENDS[1], torch.float32, "auto", False, False, 0.5, None),
    Case("muon_8bit", "triton", torch.bfloat16, "stochastic", False, False, None, None),
]
_FACTORED = [
    Case("adamw_factored", COMPILED_BACKENDS[1], torch.float32, "auto", False, False, 0.5, None),
    Case("adamw_factored:int4:disk", COMPILED_BACKENDS[-1], torch.bfloat16, "residual", False, True, None, 96),
    Case("adamw_factored:int8:cpu", "torch", torch.bfloat16, "exact", False, False, None, None),
    Case("adamw_factored:bf16:swap", COMPILED_BACKENDS[1], torch.float16, "kahan", False, False, None, None),
    Case("adamw_factored:fp32", COMPILED_BACKENDS[-1], torch.bfloat16, "nearest", False, True, 0.5, None),
    Case("adamw_factored", "triton", torch.bfloat16, "stochastic", False, False, None, None),
]
_OTHER_RULES = _LION + _MUON + _FACTORED


def all_cases():
    lion = itertools.product({case.variant: None for case in _OTHER_RULES}, *_AXES[1:4], [False], *_AXES[5:])
    return [Case(*values) for values in (*itertools.product(*_AXES), *lion)]


@functools.cache
def pairwise():
    """Few cases, in which every value of an option meets every value of every other."""

    def pairs(values):
        return set(itertools.combinations(enumerate(values), 2))

    generator, axes = random.Random(0), (_AXES[0], COMPILED_BACKENDS, *_AXES[2:])
    missing = {
        ((i, a), (j, b))
        for (i, first), (j, second) in itertools.combinations(enumerate(axes), 2)
        for a, b in itertools.product(first, second)
    }
    chosen = []
    while missing:
        fixed = dict(min(missing, key=str))
        candidates = [[fixed.get(i, generator.choice(axis)) for i, axis in enumerate(axes)] for _ in range(30)]
        best = max(candidates, key=lambda values: len(pairs(values) & missing))
        missing -= pairs(best)
        chosen.append(Case(*best))
    return chosen + [case for case in _EMULATED + _OTHER_RULES if case.backend in BACKENDS]
