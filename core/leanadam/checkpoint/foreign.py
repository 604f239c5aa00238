"""Other libraries' entries and groups. Each is told by its keys, and none of the libraries is needed to read it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from leanadam.formats.buffers import moment_names
from leanadam.formats.coding import PARAMETER_DTYPES
from leanadam.options.checks import number
from leanadam.rules import RULES, Rule
from leanadam.state.source import Source
from leanadam.state.values import OTHER_MODEL, START_AFRESH, local_part, read_step, read_tensor
from leanadam.tensors.layout import ceil_div
from leanadam.tensors.ranges import read_range
from leanadam.weights import KAHAN, WIDE

Reader = Callable[[int, int], Tensor]

BNB_BLOCK = 256
_BNB_NEST = "__bnb_optimizer_quant_state__"
_BNB_BLOCKS = (BNB_BLOCK, 2048)  # since 0.44, and before
_TORCHAO_CLASSES = ("OptimState8bit", "OptimState4bit", "OptimStateFp8")
_OTHER_OPTIMIZERS = {"momentum_buffer": "SGD or a relative of it", "exp_avg_sq_row": "Adafactor", "mu_product": "NAdam"}
_ZERO_KEYS = ("zero_stage", "base_optimizer_state", "single_partition_of_fp32_groups", "fp32_flat_groups")


def author(entry: Mapping[str, Any]) -> str:
    """Who wrote an entry that has none of our marks. DeepSpeed and fairseq mostly write as torch does."""
    if "state1" in entry or _BNB_NEST in entry:
        return "bitsandbytes"
    if "exp_avg_scale" in entry:
        return "fairseq, with --fp16-adam-stats"
    if "kahan_comp" in entry:
        return "FlashT5"
    first = entry.get("exp_avg")
    return "torchao" if type(getattr(first, "_local_tensor", first)).__name__ in _TORCHAO_CLASSES else "torch"


def first_moment(entry: Mapping[str, Any]) -> Any:
    """The value that has the parameter's shape."""
    entry = _unnested(entry)
    return next((entry[key] for key in ("exp_avg", "state1", "momentum_buffer") if key in entry), None)


def is_quantised(entry: Mapping[str, Any]) -> bool:
    return author(entry) == "torchao" or getattr(_unnested(entry).get("state1"), "dtype", None) == torch.uint8


def read_foreign(entry: Mapping[str, Any], param: Tensor, shape: tuple[int, ...], rule: Rule) -> Source:
    writer = author(entry)
    left = {key: local_part(key, value, param) for key, value in _unnested(entry).items()}
    names = moment_names(rule.buffers_in(left))
    keys = [f"state{number + 1}" for number in range(len(names))] if writer == "bitsandbytes" else names
    lacks_count = "step" not in left and len(names) > 1  # a lone momentum needs none
    if lacks_count or "max1" in left or any(key not in left for key in keys):
        raise ValueError(_unreadable(entry, writer, rule))

    step, compensation = read_step(left.pop("step", 1)), left.pop("kahan_comp", None)
    read = _read_bitsandbytes if writer == "bitsandbytes" else _read_moment
    readers = [read(left, key, shape) for key in keys]
    if left:
        raise ValueError(_unreadable(entry, writer, rule))
    kept = (
        {}
        if compensation is None
        else {"compensation": read_tensor("kahan_comp", compensation, shape, PARAMETER_DTYPES)}
    )

    def moments(start: int, stop: int) -> list[Tensor]:
        return [reader(start, stop) for reader in readers]

    return Source(step, None, names, moments, KAHAN if kept else WIDE, kept)


def refuse_partitions(checkpoint: Mapping[str, Any]) -> None:
    inner = checkpoint.get("optimizer_state_dict")
    if any(key in each for each in (checkpoint, inner) if isinstance(each, Mapping) for key in _ZERO_KEYS):
        raise ValueError(
            "The checkpoint is one of DeepSpeed ZeRO's flat partitions, which can't be told apart by parameter. "
            "Resume through DeepSpeed's load_checkpoint, or get the weights with its zero_to_fp32.py and go on with "
            "fresh optimizer state."
        )


def translate_group(group: Mapping[str, Any], entries: list[Any]) -> dict[str, Any]:
    """The group under our keys. What it doesn't say is left to the optimizer that loads it."""
    translated = dict(group)
    if "rule" in group:
        return translated
    rule = _rule_of(group, entries)
    if isinstance(group.get("betas"), list | tuple) and len(group["betas"]) == 3 and "alpha" in group:
        raise ValueError(f"The checkpoint is AdEMAMix's, which leanadam has no rule for. {START_AFRESH}.")
    if rule.name != "adam":
        unused = {"step", *RULES["adam"].keys} - {*rule.keys}  # bitsandbytes gives every optimizer Adam's keys
        return {key: value for key, value in translated.items() if key not in unused} | {"rule": rule.name}
    if "correct_bias" in group:
        translated["bias_correction"] = group["correct_bias"]
    if "kahan_sum" in group or "correct_bias" not in group:  # nanoT5's rule and transformers' old AdamW look alike
        translated["rule"] = "rms_scaled" if "kahan_sum" in group else "adam"
    if any(isinstance(entry, Mapping) and author(entry) in ("bitsandbytes", "FlashT5") for entry in entries):
        translated["decoupled_weight_decay"] = True  # even in bitsandbytes' Adam
    for key in ("lr", "initial_lr"):
        if isinstance(group.get(key), Tensor):  # torchao's doing, and not the user's
            translated[key] = number("learning rate", group[key], least=-math.inf)
    translated.pop("step", None)
    return translated


def with_step(entry: Any, group: Mapping[str, Any]) -> Any:
    """Apex's FusedAdam, which fairseq uses where it finds it, counts steps by group."""
    return {"step": group["step"], **entry} if "step" in group and isinstance(entry, Mapping) and entry else entry


def _rule_of(group: Mapping[str, Any], entries: list[Any]) -> Rule:
    """The first that suits the group's keys, or better one that has as many moments as its entries too."""
    if not (fitting := [rule for rule in RULES.values() if rule.may_be_of(group)]):
        keys = sorted(map(str, group.keys() - {"params"}))
        raise ValueError(
            f"The checkpoint is not an Adam optimizer's, nor another rule's of leanadam: a group has {keys}."
        )
    entry = next((_unnested(entry) for entry in entries if isinstance(entry, Mapping) and entry), {})
    count = sum(key in entry for key in ("exp_avg", "exp_avg_sq", "state1", "state2", "momentum_buffer"))
    matching = [rule for rule in fitting if len(rule.buffers[0].names) == count]
    if not matching and "state1" in entry:  # its SGD and RMSprop have Adam's group keys
        raise ValueError(f"The checkpoint's optimizer is bitsandbytes', but not plain Adam or Lion. {START_AFRESH}.")
    return (matching or fitting)[0]


def _unnested(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = entry.get(_BNB_NEST)
    return {**{k: v for k, v in entry.items() if k != _BNB_NEST}, **nested} if isinstance(nested, Mapping) else entry


def _unreadable(entry: Mapping[str, Any], writer: str, rule: Rule) -> str:
    keys, name = sorted(map(str, _unnested(entry))), rule.kernel.capitalize()
    if writer == "torch":
        others = (other for key, other in _OTHER_OPTIMIZERS.items() if key in entry)
        writer = next(others, f"an optimizer that is not {name}")
    elif writer == "bitsandbytes":
        writer += ", with per-tensor scales" if "max1" in keys else f", for an optimizer that is not plain {name}"
    return f"its state, with the keys {keys}, was written by {writer}, and can't be read. {START_AFRESH}"


def _read_moment(left: dict[str, Any], name: str, shape: tuple[int, ...]) -> Reader:
    """Takes what it reads out of `left`."""
    value = left.pop(name)
    if type(value).__name__ in _TORCHAO_CLASSES:
        return _read_torchao(name, value, shape)
    tensor = read_tensor(name, value, shape, PARAMETER_DTYPES)
    if f"{name}_scale" not in left:
        return lambda start, stop: read_range(tensor, start, stop)
    scale = number(f"{name}_scale", left.pop(f"{name}_scale"))
    return lambda start, stop: read_range(tensor, start, stop).float() * scale


def _read_bitsandbytes(left: dict[str, Any], name: str, shape: tuple[int, ...]) -> Reader:
    codes = read_tensor(name, left.pop(name), shape, (torch.uint8, torch.float32))
    if codes.dtype == torch.float32:
        return lambda start, stop: read_range(codes, start, stop)
    levels, scales = (_floats(key, left.pop(key, None)) for key in (f"qmap{name[-1]}", f"absmax{name[-1]}"))
    block = next((size for size in _BNB_BLOCKS if ceil_div(codes.numel(), size) == len(scales)), None)
    return _scaled(
        name, _looked_up(name, lambda start, stop: read_range(codes, start, stop), levels, 256), scales, block
    )


def _read_torchao(name: str, value: Any, shape: tuple[int, ...]) -> Reader:
    if value.shape != shape:
        raise ValueError(f"'{name}' has shape {tuple(value.shape)}, not {shape}: {OTHER_MODEL}")
    kind, size = type(value).__name__, math.prod(shape)
    codes, scales = getattr(value, "codes", None), _floats(f"{name}.scale", getattr(value, "scale", None))
    block = size // len(scales) if 0 < len(scales) <= size and size % len(scales) == 0 else None
    if kind == "OptimStateFp8":
        floats = read_tensor(name, codes, shape, (torch.float8_e4m3fn,))
        return _scaled(name, lambda start, stop: read_range(floats, start, stop).cpu().float(), scales, block)

    packed = kind == "OptimState4bit"
    stored = read_tensor(name, codes, (ceil_div(size, 2),) if packed else shape, (torch.uint8,))

    def indices(start: int, stop: int) -> Tensor:
        if not packed:
            return read_range(stored, start, stop)
        pairs = read_range(stored, start // 2, ceil_div(stop, 2))
        return torch.stack([pairs >> 4, pairs & 0xF], dim=1).view(-1)[start % 2 :][: stop - start]

    levels = _floats(f"{name}.qmap", getattr(value, "qmap", None))
    return _scaled(name, _looked_up(name, indices, levels, 16 if packed else 256), scales, block)


def _floats(name: str, value: Any) -> Tensor:
    return read_tensor(name, value, None, PARAMETER_DTYPES).reshape(-1)


def _looked_up(name: str, indices: Reader, levels: Tensor, count: int) -> Reader:
    if len(levels) != count:
        raise ValueError(f"the map of '{name}' has {len(levels)} values, not {count}: the checkpoint is damaged")
    table = levels.cpu().float()
    return lambda start, stop: table[indices(start, stop).cpu().long()]


def _scaled(name: str, values: Reader, scales: Tensor, block: int | None) -> Reader:
    """Both libraries cut the flattened tensor into blocks."""
    if block is None:
        raise ValueError(f"'{name}' has {len(scales)} scales, which fits no block size: the checkpoint is damaged")

    def read(start: int, stop: int) -> Tensor:
        near = scales[start // block : ceil_div(stop, block)].cpu().float()
        return values(start, stop) * near[torch.arange(start, stop, device="cpu") // block - start // block]

    return read
