"""The one table of variants, from which the adapters, the docs' table and the conformance suite are made."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from leanadam import config
from leanadam.choices import suggestion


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


class _Variants(Mapping[str, Variant]):
    """Looks a name up whatever its case, and answers an unknown one with the nearest."""

    def __getitem__(self, name: str) -> Variant:
        for variant in _TABLE:
            if isinstance(name, str) and variant.name == name.strip().lower().replace("-", "_"):
                return variant
        raise _UnknownVariantError(f"leanadam has no optimizer {name!r}. {suggestion(name, self)}")

    def __iter__(self) -> Iterator[str]:
        return (variant.name for variant in _TABLE)

    def __len__(self) -> int:
        return len(_TABLE)


class _UnknownVariantError(KeyError, ValueError):
    def __str__(self) -> str:
        return str(self.args[0])


VARIANTS: Mapping[str, Variant] = _Variants()
