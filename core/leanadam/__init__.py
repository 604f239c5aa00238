"""Memory-efficient Adam optimizers for PyTorch. The names exported here are the public ones."""

from leanadam.config import Adam8bitConfig, AdamConfig, AdamW8bitConfig, AdamWConfig
from leanadam.memory import MemoryReport
from leanadam.optimizer import Adam, AdamW
from leanadam.presets import Adam8bit, AdamW8bit
from leanadam.variants import VARIANTS

__version__ = "0.1.0"

__all__ = [
    "VARIANTS",
    "Adam",
    "Adam8bit",
    "Adam8bitConfig",
    "AdamConfig",
    "AdamW",
    "AdamW8bit",
    "AdamW8bitConfig",
    "AdamWConfig",
    "MemoryReport",
]
