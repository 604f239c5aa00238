"""`muon_groups`: which of a model's parameters are hidden matrices.

A tensor goes to Muon only if its module is known to multiply by it. Whatever is in doubt gets AdamW, which suits any.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from leanadam.tensors.flat import is_flattened
from leanadam.tensors.shards import is_distributed

Kind = tuple[tuple[str, Any], ...]
"""The keys that a parameter's group needs."""

MATRIX: Kind = (("rule", "muon"),)
ADAM: Kind = (("rule", "adam"),)
_TRANSPOSED, _STACKED, _FLATTENED = ("transposed", True), ("stacked", True), ("stacked", False)

_HEADS = ("head", "classifier", "score", "qa_outputs", "output_projection")
_MOST_INPUT_CHANNELS = 4  # of a convolution that reads an image or a sound, and so is an embedding


def muon_groups(model: nn.Module, params: ParamsT | None = None, *, adam: Iterable[str] = ()) -> list[dict[str, Any]]:
    """Returns groups for `Muon`: hidden matrices get Muon, and embeddings, the head and vectors get AdamW.

    Args:
        params: Parameters or groups to divide, by default all of the model's. Each part of a group keeps its options,
            and a group that names a `rule` stays whole.
        adam: Parameters whose names contain any of these strings get AdamW too.
    """
    _refuse_shards(model)
    kinds = kinds_in(model, [adam] if isinstance(adam, str) else list(adam))
    given: list[Any] = list(model.parameters() if params is None else params)
    groups = given if given and isinstance(given[0], dict) else [{"params": given}]
    parts = [part for group in groups for part in ([group] if "rule" in group else _divided(group, kinds))]
    if not any(part["rule"] == "muon" for part in parts):
        message = f"{type(model).__name__} has no hidden matrix for Muon, so all its parameters get AdamW."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return parts


def _divided(group: dict[str, Any], kinds: dict[Tensor, Kind]) -> list[dict[str, Any]]:
    items: list[Any] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    if "param_names" in group:
        items = list(zip(group["param_names"], items, strict=True))
    parts: dict[Kind, list[Any]] = {}
    for item in items:
        parts.setdefault(kinds.get(item[1] if isinstance(item, tuple) else item, ADAM), []).append(item)
    options = {key: value for key, value in group.items() if key != "param_names"}
    return [options | dict(kind) | {"params": parts[kind]} for kind in sorted(parts, key=lambda kind: kind == ADAM)]


def kinds_in(model: nn.Module, adam: Sequence[str] = ()) -> dict[Tensor, Kind]:
    """A tied weight gets AdamW if it would under any of its names."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    if unmatched := [part for part in adam if not any(part in name for name in names)]:
        raise ValueError(f"adam has {unmatched}, which is in no parameter's name.")
    kinds: dict[Tensor, Kind] = {param: ADAM for head in _heads(model) for param in head.parameters()}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, param in module.named_parameters(path, recurse=False):
            if kinds.get(param) != ADAM:
                kinds[param] = ADAM if any(part in name for part in adam) else _kind(module, name, param)
    return kinds


def _kind(module: nn.Module, name: str, param: Tensor) -> Kind:
    own_name, owner = name.rpartition(".")[2], type(module).__name__
    if param.ndim < 2 or "bias" in own_name or "embed" in name.lower():
        return ADAM
    if isinstance(module, nn.modules.conv._ConvNd):
        is_hidden = own_name == "weight" and module.groups == 1 and module.in_channels > _MOST_INPUT_CHANNELS
        kind = (*MATRIX, _FLATTENED, *[_TRANSPOSED] * module.transposed)
        return kind if is_hidden and len(param) > 1 else ADAM
    if min(param.shape[-2:]) == 1:
        return ADAM
    if param.ndim == 3 and "expert" in f"{name} {owner}".lower():
        return (*MATRIX, _STACKED, *[_TRANSPOSED] * bool(getattr(module, "is_transposed", False)))
    multiplies = isinstance(module, nn.Linear | nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase)
    if param.ndim == 2 and "weight" in own_name and (multiplies or "Linear" in owner or owner == "Conv1D"):
        return (*MATRIX, *[_TRANSPOSED] * (owner == "Conv1D"))  # Hugging Face's, which has a row for each input
    return ADAM


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    """Those that say so or are named so, the only layer with an output for each token, and the model's last layer.

    The last layer doesn't count if it is inside one of a list of blocks.
    """
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if hasattr(type(module), "get_output_embeddings") and (head := module.get_output_embeddings()):
            yield head
        if (name := path.rpartition(".")[2]) in _HEADS or name.endswith("_head"):
            yield module
    tokens = max((each.num_embeddings for each in modules.values() if isinstance(each, nn.Embedding)), default=None)
    widest = [each for each in modules.values() if isinstance(each, nn.Linear) and each.out_features == tokens]
    if len(widest) == 1:
        yield widest[0]
    layers = [path for path, each in modules.items() if isinstance(each, nn.Linear | nn.modules.conv._ConvNd)]
    for steps in (path.split(".") for path in layers[-1:]):
        if not any(isinstance(modules.get(".".join(steps[:end])), nn.ModuleList) for end in range(len(steps) - 1)):
            yield modules[".".join(steps)]


def _refuse_shards(model: nn.Module) -> None:
    """A flat shard would pass for a vector, and a plain slice of a matrix for a whole one."""
    params = list(model.parameters())
    is_split = any((getattr(each, "_tp_size", None) or 1) > 1 for each in model.modules())
    engines = {
        "FSDP1 has flattened it": any(map(is_flattened, params)),
        "DeepSpeed's ZeRO-3 has partitioned it": any(hasattr(param, "ds_id") for param in params),
        "fairscale has flattened it": any(type(param).__name__ == "FlatParameter" for param in params),
        "tensor parallelism has split it into plain tensors": is_split and not any(map(is_distributed, params)),
    }
    if found := [engine for engine, applies in engines.items() if applies]:
        raise RuntimeError(
            f"Muon needs the model's whole matrices, and {found[0]}. Use FSDP2, which is "
            "torch.distributed.fsdp.fully_shard, or torch's own tensor parallelism."
        )
