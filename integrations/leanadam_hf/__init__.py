"""leanadam's optimizers as `optim=` values of the Hugging Face `Trainer`. Importing this changes nothing."""

from leanadam_hf.choice import optimizer_cls_and_kwargs
from leanadam_hf.health import log_health
from leanadam_hf.registration import register, unregister

__all__ = ["log_health", "optimizer_cls_and_kwargs", "register", "unregister"]
