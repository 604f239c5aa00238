"""leanadam's optimizers in Lightning, under either of its names: `lightning` or `pytorch_lightning`."""

from leanadam_lightning import under_deepspeed
from leanadam_lightning.configure import configure_optimizers
from leanadam_lightning.health_logger import HealthLogger
from leanadam_lightning.swap_scheduler import SwapScheduler

__all__ = ["HealthLogger", "SwapScheduler", "configure_optimizers"]

under_deepspeed.extend()
