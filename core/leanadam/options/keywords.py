"""The types of the shared keywords, for IDEs, type checkers and LightningCLI. A test holds them to the table."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

StateName = Literal["fp32", "bf16", "fp16", "int8", "fp8", "int4", "lossless", "lossless_bf16"]
WeightsName = Literal["auto", "nearest", "stochastic", "kahan", "residual", "exact"]
PlacementName = Literal["device", "swap", "cpu", "disk", "auto"]
GradientsName = Literal["keep", "offload", "release"]
AccumulateName = Literal["fp32", "bf16"]
AdjustLrName = Literal["original", "match_rms_adamw"]
BackendName = Literal["auto", "native", "triton", "torch"]


class Settings(TypedDict, total=False):
    """Those that concern a whole optimizer, and are never saved in a checkpoint."""

    placement: PlacementName
    buffer_bytes: int | None
    resident_bytes: int | None
    mem_fraction_static: float
    state_keys: Sequence[str] | None
    cpu_threads: int | None
    offload_dir: str | os.PathLike[str] | None
    gradients: GradientsName
    accumulate_in: AccumulateName
    max_grad_norm: float | None
    process_group: Any
    backend: BackendName
    monitor: bool
    announce: bool
    fused: bool | None
    capturable: bool
    differentiable: bool


class SharedOptions(Settings, total=False):
    """Those that every optimizer takes."""

    maximize: bool
    state: StateName
    weights: WeightsName
    block_size: int | None
    seed: int
    state_overrides: Mapping[Any, StateName] | None


class AdamOptions(SharedOptions, total=False):
    """With the two that some presets name themselves. LightningCLI refuses a keyword that it finds twice."""

    bias_correction: bool
    foreach: bool | None
