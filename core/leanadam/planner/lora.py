"""A model as peft's LoRA leaves it (Hu et al., 2022), on a base that may be in 4 bits (Dettmers et al., 2023)."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch

from leanadam.grouping import ADAM, MATRIX
from leanadam.options.checks import suggestion
from leanadam.planner.models import Model, Weight

ALL_LINEAR = "all-linear"

# peft takes the names that experts' layers had before transformers 5 stacked them.
_STACKED = {"w2": "experts.down_proj", **dict.fromkeys(("w1", "w3", "gate_proj", "up_proj"), "experts.gate_up_proj")}


def read_modules(modules: str | Iterable[str]) -> tuple[str, ...]:
    """From a list, or from text such as `q_proj,v_proj` or `["q_proj", "v_proj"]`."""
    is_list = isinstance(modules, Iterable) and not isinstance(modules, str)
    names = re.findall(r"[^\s,;'\"\[\]()]+", " ".join(map(str, modules)) if is_list else str(modules))
    if not names:
        raise ValueError(f"Invalid lora_modules: {modules!r}. Give names such as 'q_proj,v_proj', or '{ALL_LINEAR}'.")
    if not any(re.fullmatch("(?i)all([-_]linear)?", name) for name in names):
        return tuple(dict.fromkeys(names))
    if len(names) > 1:
        raise ValueError(f"Invalid lora_modules: as in peft, '{ALL_LINEAR}' stands alone. Name each module instead.")
    return (ALL_LINEAR,)


def with_lora(model: Model, rank: int, modules: tuple[str, ...], in_4_bits: bool) -> Model:
    """The base is frozen. The adapters are in fp32, as peft makes them whatever the base's dtype."""
    if any(".lora_A." in f".{each.name}." for each in model.matrices):
        raise ValueError("This model has LoRA adapters already. Plan it as it is, with no lora_rank.")
    adapted = set()
    for target in modules:
        endings = (f".{target}", f".{_STACKED.get(target, target)}")
        found = {
            each
            for each in model.matrices
            if (each.is_hidden if target == ALL_LINEAR else f".{each.name}".endswith(endings))
        }
        if not found:
            names = dict.fromkeys(each.name.rpartition(".")[2] for each in model.matrices)
            advice = suggestion(target, names) if names else "It has no linear layer or embedding."
            raise ValueError(f"Invalid lora_modules: the model has no '{target}'. {advice}")
        adapted |= found
    weights = [weight._replace(trains=False) for weight in model.weights]
    for each in model.matrices:
        if in_4_bits and each.is_quantizable and not weights[each.position].scales:
            weights[each.position] = weights[each.position]._replace(scales="int8")
        if each in adapted:
            shapes = (rank * each.stacked, each.inputs), (each.outputs, rank * each.stacked)
            weights += [Weight(shape, torch.float32, True, kind=MATRIX if each.is_hidden else ADAM) for shape in shapes]
    return model._replace(weights=tuple(weights))
