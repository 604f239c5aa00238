"""A frozen, validated config for each variant. Its fields are the optimizer's keywords."""

from __future__ import annotations

import abc
import dataclasses
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch.optim.optimizer import ParamsT
from typing_extensions import Self

from leanadam import optimizer, presets
from leanadam.backends import BackendName
from leanadam.options import StateName, WeightsName
from leanadam.parsing import parse_options
from leanadam.placement import PlacementName
from leanadam.settings import AccumulateName, GradientsName


@dataclass(frozen=True, kw_only=True)
class Config(abc.ABC):  # not a pure dataclass, so LightningCLI takes any subclass by its class_path
    """The base of every config, with what all variants take. Text is accepted wherever a number or a flag is due."""

    optimizer_class: ClassVar[type[optimizer.Adam]]

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    amsgrad: bool = False
    maximize: bool = False
    weights: WeightsName = "auto"
    block_size: int | None = None
    seed: int = 0
    placement: PlacementName = "device"
    buffer_bytes: int | None = None
    mem_fraction_static: float = 0.8
    state_keys: tuple[str, ...] | None = None
    cpu_threads: int | None = None
    offload_dir: str | None = None
    gradients: GradientsName = "keep"
    accumulate_in: AccumulateName = "fp32"
    max_grad_norm: float | None = None
    backend: BackendName = "auto"

    def __post_init__(self) -> None:
        for name, value in self._parse(vars(self)).items():
            object.__setattr__(self, name, value)
        # The optimizer holds the one copy of the checks. Backend and threads concern the machine that trains.
        self.build([{"params": []}], backend="torch", cpu_threads=1 if self.cpu_threads is None else self.cpu_threads)

    @classmethod
    def parse(cls, options: str | Mapping[str, Any] = "", **defaults: Any) -> Self:
        """From a mapping, or from text such as `"lr=1e-4, betas=(0.9, 0.95)"`. `options` override `defaults`."""
        return cls(**{**cls._parse(defaults), **cls._parse(options)})

    def keywords(self) -> dict[str, Any]:
        """The keyword arguments for `optimizer_class`."""
        return dataclasses.asdict(self)

    def build(self, params: ParamsT, **overrides: Any) -> optimizer.Adam:
        """The optimizer. `overrides` takes what a config can't hold, such as a `process_group`."""
        construct: Callable[..., optimizer.Adam] = self.optimizer_class
        return construct(params, **{**self.keywords(), **overrides})

    @classmethod
    def _parse(cls, options: str | Mapping[str, Any]) -> dict[str, Any]:
        hints = typing.get_type_hints(cls)
        fields = {field.name: hints[field.name] for field in dataclasses.fields(cls)}
        return parse_options(options, fields, cls.optimizer_class.__name__)


@dataclass(frozen=True, kw_only=True)
class AdamWConfig(Config):
    optimizer_class: ClassVar[type[optimizer.Adam]] = optimizer.AdamW
    state: StateName = "fp32"
    bias_correction: bool = True


@dataclass(frozen=True, kw_only=True)
class AdamConfig(Config):
    optimizer_class = optimizer.Adam
    weight_decay: float = 0.0
    state: StateName = "fp32"
    bias_correction: bool = True


@dataclass(frozen=True, kw_only=True)
class _LowBitConfig(Config):
    block_size: int | None = 256
    bf16_stochastic_round: bool | None = None
    bias_correction: bool = True


@dataclass(frozen=True, kw_only=True)
class AdamW8bitConfig(_LowBitConfig):
    optimizer_class = presets.AdamW8bit


@dataclass(frozen=True, kw_only=True)
class Adam8bitConfig(_LowBitConfig):
    optimizer_class = presets.Adam8bit
    weight_decay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class AdamW4bitConfig(_LowBitConfig):
    optimizer_class = presets.AdamW4bit
    block_size: int | None = 128


@dataclass(frozen=True, kw_only=True)
class Adam4bitConfig(_LowBitConfig):
    optimizer_class = presets.Adam4bit
    weight_decay: float = 0.0
    block_size: int | None = 128


@dataclass(frozen=True, kw_only=True)
class AdamWFp8Config(_LowBitConfig):
    optimizer_class = presets.AdamWFp8


@dataclass(frozen=True, kw_only=True)
class AdamFp8Config(_LowBitConfig):
    optimizer_class = presets.AdamFp8
    weight_decay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class AdamWCompressedConfig(Config):
    optimizer_class = presets.AdamWCompressed
    state: Literal["lossless", "lossless_bf16"] | None = None
    bias_correction: bool = True


@dataclass(frozen=True, kw_only=True)
class AdamWScaleConfig(Config):
    optimizer_class = presets.AdamWScale
    eps: float = 1e-6
    weight_decay: float = 0.0
    kahan_sum: bool = False
    correct_bias: bool = True
    use_state_dtype: str | None = None
    state: StateName | None = None


@dataclass(frozen=True, kw_only=True)
class AdamWSwapConfig(AdamWConfig):
    optimizer_class = presets.AdamWSwap
    placement: PlacementName = "swap"


@dataclass(frozen=True, kw_only=True)
class CPUAdamConfig(Config):
    optimizer_class = presets.CPUAdam
    weight_decay: float = 0.0
    placement: PlacementName = "cpu"
    bias_correction: bool = True
    use_fp16_stats: bool = False
    state: StateName | None = None
