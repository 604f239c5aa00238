"""Memory-efficient Adam optimizers for PyTorch. The names exported here are the public ones."""

from leanadam.config import (
    VARIANTS,
    Adam4bitConfig,
    Adam8bitConfig,
    AdamConfig,
    AdamFp8Config,
    AdamW4bitConfig,
    AdamW8bitConfig,
    AdamWCompressedConfig,
    AdamWConfig,
    AdamWFp8Config,
    AdamWScaleConfig,
    AdamWSwapConfig,
    Config,
    CPUAdamConfig,
)
from leanadam.optimizer import Adam, AdamW, Optimizer
from leanadam.planner import plan
from leanadam.presets import (
    Adam4bit,
    Adam8bit,
    AdamFp8,
    AdamW4bit,
    AdamW8bit,
    AdamWCompressed,
    AdamWFp8,
    AdamWScale,
    AdamWSwap,
    CPUAdam,
)
from leanadam.step.memory import MemoryReport

__version__ = "0.1.0"

__all__ = [
    "VARIANTS",
    "Adam",
    "Adam4bit",
    "Adam4bitConfig",
    "Adam8bit",
    "Adam8bitConfig",
    "AdamConfig",
    "AdamFp8",
    "AdamFp8Config",
    "AdamW",
    "AdamW4bit",
    "AdamW4bitConfig",
    "AdamW8bit",
    "AdamW8bitConfig",
    "AdamWCompressed",
    "AdamWCompressedConfig",
    "AdamWConfig",
    "AdamWFp8",
    "AdamWFp8Config",
    "AdamWScale",
    "AdamWScaleConfig",
    "AdamWSwap",
    "AdamWSwapConfig",
    "CPUAdam",
    "CPUAdamConfig",
    "Config",
    "MemoryReport",
    "Optimizer",
    "plan",
]
