"""The one table of variants, from which the adapters, the docs' table and the conformance suite are made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from leanadam import config


@dataclass(frozen=True)
class Variant:
    name: str
    """What the frameworks call it."""
    config: type[config.Config]
    summary: str


_TABLE = (
    Variant("adamw_8bit", config.AdamW8bitConfig, "8-bit state"),
    Variant("adam_8bit", config.Adam8bitConfig, "8-bit state, L2 decay"),
    Variant("adamw_4bit", config.AdamW4bitConfig, "4-bit state"),
    Variant("adam_4bit", config.Adam4bitConfig, "4-bit state, L2 decay"),
    Variant("adamw_fp8", config.AdamWFp8Config, "State in 8-bit floats"),
    Variant("adam_fp8", config.AdamFp8Config, "State in 8-bit floats, L2 decay"),
    Variant("adamw_compressed", config.AdamWCompressedConfig, "Losslessly compressed state"),
    Variant("adamw_swap", config.AdamWSwapConfig, "State on the host, swapped in for each step"),
    Variant("cpu_adam", config.CPUAdamConfig, "State and update on the host"),
    Variant("adamw_scale", config.AdamWScaleConfig, "Steps scaled by each tensor's RMS"),
    Variant("lean_adamw", config.AdamWConfig, "Any combination, by options"),
)

VARIANTS: Mapping[str, Variant] = MappingProxyType({variant.name: variant for variant in _TABLE})
