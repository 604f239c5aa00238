"""What fairseq 0.12.2 needs, once it is imported, to run on current Python and torch. No installed file is edited."""

from __future__ import annotations

import argparse
import functools
import warnings
from typing import Any

import numpy
import torch
from fairseq.data import Dictionary
from fairseq.dataclass import FairseqDataclass
from fairseq.distributed import utils as distributed_utils
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase


def apply() -> None:
    FairseqDataclass.__init_subclass__ = classmethod(_give_hash)
    if hasattr(torch.serialization, "add_safe_globals"):
        torch.serialization.add_safe_globals(_in_checkpoints())
    distributed_utils._broadcast_object_slow = _broadcast_object
    _disable_fast_path()
    # They are about how fairseq calls hydra, which its users can't change.
    warnings.filterwarnings("ignore", r"(?s).*(hydra\.cc/docs/(\S+/)?upgrades|hydra\.experimental\.)")


def _give_hash(cls: Any) -> None:
    """Plug-ins, which are imported later, nest their configs as fairseq does."""
    cls.__hash__ = object.__hash__


def _in_checkpoints() -> list[Any]:
    """The plain data that fairseq saves and `weights_only=True` refuses: arguments, vocabularies and BLEU counts."""
    rebuilders: list[Any] = [numpy.zeros(0).__reduce__()[0], numpy.float64(0).__reduce__()[0]]
    return [
        argparse.Namespace,
        Dictionary,
        numpy.ndarray,
        numpy.dtype,
        *(type(numpy.dtype(name)) for name in ("int32", "int64", "float32", "float64")),
        *((each, f"numpy.{core}.multiarray.{each.__name__}") for each in rebuilders for core in ("core", "_core")),
    ]


def _broadcast_object(obj: Any, src_rank: int, group: Any, dist_device: torch.device) -> Any:
    """fairseq's own goes through `torch.load`, which now refuses the config that rank 0 has made."""
    objects = [obj]
    torch.distributed.broadcast_object_list(objects, src_rank, group, dist_device)
    return objects[0]


def _disable_fast_path() -> None:
    """It calls a private torch operator, whose masks have changed since."""
    stock = TransformerEncoderLayerBase.__init__

    @functools.wraps(stock)
    def construct(self: Any, *arguments: Any, **keywords: Any) -> None:
        stock(self, *arguments, **keywords)
        self.can_use_fastpath = False

    TransformerEncoderLayerBase.__init__ = construct
