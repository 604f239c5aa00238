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
from fairseq.models import distributed_fairseq_model
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
from torch.nn.parallel import DistributedDataParallel

_FAST_PATH_COPIES = {f"{part}_{kind}" for part in ("in_proj", "out_proj", "fc1", "fc2") for kind in ("weight", "bias")}


def apply() -> None:
    FairseqDataclass.__init_subclass__ = classmethod(_give_hash)
    if hasattr(torch.serialization, "add_safe_globals"):
        torch.serialization.add_safe_globals(_in_checkpoints())
    distributed_utils._broadcast_object_slow = _broadcast_object
    _disable_fast_path()
    _load_flattened_layers()
    distributed_fairseq_model.DistributedDataParallel = _distributed_data_parallel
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


def _load_flattened_layers() -> None:
    """The layer's loader copies weights for the fast path by their names, which a shard's checkpoint doesn't have."""
    stock = TransformerEncoderLayerBase._load_from_state_dict

    @functools.wraps(stock)
    def load(self: Any, state_dict: Any, prefix: str, *arguments: Any) -> None:
        is_flattened = not any(key.startswith(f"{prefix}self_attn.q_proj.") for key in state_dict)
        (torch.nn.Module._load_from_state_dict if is_flattened else stock)(self, state_dict, prefix, *arguments)

    TransformerEncoderLayerBase._load_from_state_dict = load


def _distributed_data_parallel(module: torch.nn.Module, **keywords: Any) -> DistributedDataParallel:
    """For `pytorch_ddp`, which would wait for the gradients of the fast path's copies, and name a GPU on the CPU."""
    copies = [
        name
        for path, layer in module.named_modules()
        if isinstance(layer, TransformerEncoderLayerBase)
        for name, _ in layer.named_parameters(path, recurse=False)
        if name.rpartition(".")[2] in _FAST_PATH_COPIES
    ]
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, [*ignored, *copies])
    if all(param.is_cpu for param in module.parameters()):
        keywords |= {"device_ids": None, "output_device": None}
    return DistributedDataParallel(module, **keywords)
