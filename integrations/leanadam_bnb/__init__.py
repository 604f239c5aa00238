"""bitsandbytes' optimizers, run by leanadam: `import leanadam_bnb as bnb`. Importing this changes nothing."""

from leanadam_bnb import nn, optim

__all__ = ["nn", "optim"]
