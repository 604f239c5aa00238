"""A frozen, validated config for each optimizer, whose fields are its keywords, and the table of variants."""

from __future__ import annotations

import abc
import dataclasses
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import nn
from torch.optim.optimizer import ParamsT
from typing_extensions import Self

from leanadam import optimizer, presets
from leanadam.grouping import muon_groups
from leanadam.options.checks import suggestion
from leanadam.options.keywords import (
    AccumulateName,
    AdjustLrName,
    BackendName,
    GradientsName,
    PlacementName,
    StateName,
    WeightsName,
)
from leanadam.options.table import OPTIONS
from leanadam.options.text import parse_options
from leanadam.rules import RULES
from leanadam.rules.muon import NS_COEFFICIENTS


@dataclass(frozen=True, kw_only=True)
class Config(abc.ABC):  # not a pure dataclass, so LightningCLI takes any subclass by its class_path
    """The base class of the configs: frozen, checked options for one optimizer class.

    The fields are that class's keywords. Numbers and flags may be given as text.
    """

    optimizer_class: ClassVar[type[optimizer.Optimizer]]

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    amsgrad: bool = False
    maximize: bool = False
    weights: WeightsName = "auto"
    block_size: int | None = None
    seed: int = 0
    state_overrides: dict[str, StateName] | None = dataclasses.field(default=None, hash=False)
    placement: PlacementName = "device"
    buffer_bytes: int | None = None
    resident_bytes: int | None = None
    mem_fraction_static: float = 0.8
    state_keys: tuple[str, ...] | None = None
    cpu_threads: int | None = None
    offload_dir: str | None = None
    gradients: GradientsName = "keep"
    accumulate_in: AccumulateName = "fp32"
    max_grad_norm: float | None = None
    backend: BackendName = "auto"
    monitor: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.name not in self.options() and getattr(self, field.name) != field.default:
                raise ValueError(f"{self.optimizer_class.__name__} has no option '{field.name}'.")
        for name, value in self._parse(self.keywords()).items():
            object.__setattr__(self, name, value)
        # The optimizer holds the one copy of the checks. Backend and threads concern the machine that trains.
        threads = 1 if self.cpu_threads is None else self.cpu_threads
        self.build([{"params": []}], backend="torch", cpu_threads=threads, state_overrides=None)

    @classmethod
    def parse(cls, options: str | Mapping[str, Any] = "", **defaults: Any) -> Self:
        """Reads a mapping, or text such as `"lr=1e-4, betas=(0.9, 0.95)"`. `options` override `defaults`."""
        return cls(**{**cls._parse(defaults), **cls._parse(options)})

    def keywords(self) -> dict[str, Any]:
        """Returns the keyword arguments for `optimizer_class`."""
        return {name: getattr(self, name) for name in self.options()}

    @classmethod
    def options(cls) -> dict[str, str]:
        """Returns the names of the fields that the optimizer takes, each with a line of help."""
        keys, fields = RULES[cls.optimizer_class._RULE].keys, dataclasses.fields(cls)
        return {
            field.name: option.help if option else field.metadata.get("help", "")
            for field in fields
            if (option := OPTIONS.get(field.name)) is None or option.scope != "rule" or option.name in keys
        }

    @classmethod
    def needs_whole_tensors(cls) -> bool:
        """Whether the rule would take different steps on a model that an engine has flattened."""
        return RULES[cls.optimizer_class._RULE].needs_whole_tensors

    def groups(self, model: nn.Module, params: ParamsT | None = None) -> ParamsT:
        """Returns `params`, by default all of the model's parameters, grouped as `build` needs them."""
        return model.parameters() if params is None else params

    @classmethod
    def needs_model(cls) -> bool:
        """Whether `groups` must be called before `build`, as for Muon."""
        return cls.groups is not Config.groups

    def build(self, params: ParamsT, **overrides: Any) -> optimizer.Optimizer:
        """Returns the optimizer. `overrides` takes what a config can't hold, such as a `process_group`."""
        construct: Callable[..., optimizer.Optimizer] = self.optimizer_class
        return construct(params, **{**self.keywords(), **overrides})

    @classmethod
    def _parse(cls, options: str | Mapping[str, Any]) -> dict[str, Any]:
        hints = typing.get_type_hints(cls)
        return parse_options(options, {name: hints[name] for name in cls.options()}, cls.optimizer_class.__name__)


def _alias(default: Any, help: str) -> Any:
    """A field for another library's keyword, which stands for one of ours."""
    return dataclasses.field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class AdamWConfig(Config):
    optimizer_class: ClassVar[type[optimizer.Optimizer]] = optimizer.AdamW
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
    bf16_stochastic_round: bool | None = _alias(None, "`True` is `weights='stochastic'`, and `False` is `'nearest'`.")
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
    kahan_sum: bool = _alias(False, "`True` is `weights='kahan'`.")
    correct_bias: bool = _alias(True, "The same as `bias_correction`.")
    use_state_dtype: str | None = _alias(None, "A dtype, for the `state` of that name.")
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
    use_fp16_stats: bool = _alias(False, "`True` is `state='fp16'`.")
    state: StateName | None = None


@dataclass(frozen=True, kw_only=True)
class AdamWFactoredConfig(AdamWConfig):
    optimizer_class = presets.AdamWFactored
    state: StateName = "int4"
    factor_embeddings: bool = False


@dataclass(frozen=True, kw_only=True)
class _LionConfig(Config):
    lr: float = 1e-4
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class LionConfig(_LionConfig):
    optimizer_class = presets.Lion
    state: StateName = "fp32"


@dataclass(frozen=True, kw_only=True)
class Lion8bitConfig(_LionConfig):
    optimizer_class = presets.Lion8bit


@dataclass(frozen=True, kw_only=True)
class _MuonConfig(Config):
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = NS_COEFFICIENTS
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: AdjustLrName | None = None
    adam_betas: tuple[float, float] = _alias((0.9, 0.999), "The `betas` of the parameters that get AdamW.")
    adam_eps: float = _alias(1e-8, "The `eps` of the parameters that get AdamW.")

    def groups(self, model: nn.Module, params: ParamsT | None = None) -> ParamsT:
        """`muon_groups`. Unless `adjust_lr_fn` is set they get `"match_rms_adamw"`, so that one rate suits them all."""
        scaling = {"adjust_lr_fn": self.adjust_lr_fn or "match_rms_adamw"}
        return [scaling | group if group["rule"] == "muon" else group for group in muon_groups(model, params)]


@dataclass(frozen=True, kw_only=True)
class MuonConfig(_MuonConfig):
    optimizer_class = presets.Muon
    state: StateName = "fp32"


@dataclass(frozen=True, kw_only=True)
class Muon8bitConfig(_MuonConfig):
    optimizer_class = presets.Muon8bit


@dataclass(frozen=True)
class Variant:
    name: str
    """What the frameworks call it."""
    config: type[Config]
    summary: str


# The adapters, the manual's table and the conformance suite are all made from this.
_TABLE = (
    Variant("adamw_8bit", AdamW8bitConfig, "8-bit state"),
    Variant("adam_8bit", Adam8bitConfig, "8-bit state, L2 decay"),
    Variant("adamw_4bit", AdamW4bitConfig, "4-bit state"),
    Variant("adam_4bit", Adam4bitConfig, "4-bit state, L2 decay"),
    Variant("adamw_fp8", AdamWFp8Config, "State in 8-bit floats"),
    Variant("adam_fp8", AdamFp8Config, "State in 8-bit floats, L2 decay"),
    Variant("adamw_compressed", AdamWCompressedConfig, "Losslessly compressed state"),
    Variant("adamw_swap", AdamWSwapConfig, "State on the host, swapped in for each step"),
    Variant("cpu_adam", CPUAdamConfig, "State and update on the host"),
    Variant("adamw_scale", AdamWScaleConfig, "Steps scaled by each tensor's RMS"),
    Variant("lean_adamw", AdamWConfig, "Any combination, by options"),
    Variant("lean_lion", LionConfig, "Lion, in any combination"),
    Variant("lean_muon", MuonConfig, "Muon for hidden matrices and AdamW for the rest, in any combination"),
    Variant("muon_8bit", Muon8bitConfig, "Muon for hidden matrices and AdamW for the rest, with 8-bit state"),
    Variant("adamw_factored", AdamWFactoredConfig, "A factored second moment and a 4-bit momentum"),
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
"""The optimizers by their names in the frameworks, such as `"adamw_8bit"`. Each has `name`, `config` and `summary`."""
