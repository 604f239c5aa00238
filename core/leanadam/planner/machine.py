"""The machine to plan for: sizes as typed, GPUs by name, or this one."""

from __future__ import annotations

import difflib
import re
from typing import Any, NamedTuple

import torch

from leanadam.options.text import parse_size
from leanadam.placement.host_memory import total_bytes

# GiB on the box, and GiB that CUDA gives a program under Linux: the least in users' published logs, rounded down.
# fmt: off
_REPORTED = (
    ("RTX 3080", 10, 9.7), ("RTX 3090", 24, 23.6), ("RTX 4080", 16, 15.6), ("RTX 4090", 24, 23.5),
    ("RTX 5060 Ti", 16, 15.4), ("RTX 5070 Ti", 16, 15.4), ("RTX 5090", 32, 31.3), ("RTX 4070 Laptop", 8, 7.6),
    ("RTX 5090 Laptop", 24, 23.4), ("RTX A4000", 16, 15.5), ("RTX A6000", 48, 47.4), ("RTX PRO 6000", 96, 94.9),
    ("T4", 16, 14.5), ("L4", 24, 22.1), ("L20", 48, 44.3), ("L40S", 48, 44.3), ("A10G", 24, 22.0),
    ("A100", 40, 39.3), ("A100", 80, 79.1), ("H20", 96, 95.0), ("H100", 80, 79.1), ("H200", 141, 139.8),
)
# The others get the least share that a card above has. It is smaller where error correction takes part of the memory.
_BY_SHARE = {
    0.95: (
        ("GTX 1080 Ti", 11), ("RTX 2080 Ti", 11), ("RTX 3060", 8), ("RTX 3060", 12), ("RTX 3060 Ti", 8),
        ("RTX 3070", 8), ("RTX 3070 Ti", 8), ("RTX 3080", 12), ("RTX 3080 Ti", 12), ("RTX 3090 Ti", 24),
        ("RTX 4060", 8), ("RTX 4060 Ti", 8), ("RTX 4060 Ti", 16), ("RTX 4070", 12), ("RTX 4070 Super", 12),
        ("RTX 4070 Ti", 12), ("RTX 4070 Ti Super", 16), ("RTX 4080 Super", 16), ("RTX 5060", 8), ("RTX 5060 Ti", 8),
        ("RTX 5070", 12), ("RTX 5080", 16), ("RTX 4060 Laptop", 8), ("RTX 4080 Laptop", 12), ("RTX 4090 Laptop", 16),
        ("RTX A5000", 24), ("RTX 6000 Ada", 48), ("P100", 12), ("P100", 16), ("V100", 16), ("V100", 32), ("A30", 24),
        ("A800", 40), ("A800", 80), ("H20", 141), ("H800", 80), ("H100 NVL", 94), ("B200", 180), ("RX 7900 XT", 20),
        ("RX 7900 XTX", 24), ("MI210", 64), ("MI300X", 192),
    ),
    0.90: (("A10", 24), ("A40", 48), ("L40", 48)),
}
# fmt: on

# What drivers and shops add to a name, with no bearing on the memory.
_NOISE = re.compile(
    r"nvidia|geforce|tesla|amd|instinct|radeon|[rg]tx|rx|gpu|generation|blackwell|workstation|server|edition|oam"
    r"|pci-?e|sxm[2-6]?(?!\d)|sxm|hbm\de?"
)


class Gpu(NamedTuple):
    usable_bytes: int
    name: str | None = None


_CARDS = [*_REPORTED, *((name, size, size * share) for share, cards in _BY_SHARE.items() for name, size in cards)]
_GPUS = {(name, size): Gpu(int(usable * 2**30), f"{name} {size}GB") for name, size, usable in sorted(_CARDS)}


def read_gpu(gpu: Any, count: int) -> Gpu:
    """From a size or a name. `None` is the smallest of this machine's first `count`."""
    if gpu is None:
        return _own_gpu(count)
    return Gpu(size) if (size := _size(gpu)) else _named(str(gpu))


def read_ram(ram: Any) -> int:
    if (size := total_bytes() if ram is None else _size(ram)) is None:
        raise ValueError(f"Invalid ram: {ram!r}. Give a size with its unit, such as '64GB' or '128GiB'.")
    return size


def _size(value: Any) -> int | None:
    size = parse_size(value) if isinstance(value, str) else value
    return int(size) if isinstance(size, int | float) and 10**6 <= size < 2**60 else None


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9.]", "", _NOISE.sub("", name.lower().replace("mobile", "laptop")))


def _named(typed: str) -> Gpu:
    key, names = _key(typed), {gpu: _key(name) for (name, _), gpu in _GPUS.items()}
    found = [gpu for (_, size), gpu in _GPUS.items() if re.fullmatch(f"{names[gpu]}({size}(g|gb|gib)?)?", key)]
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"{typed.strip()} comes in several sizes. Choose from: {_listed(found)}.")
    close = difflib.get_close_matches(key, set(names.values()), cutoff=0.75)
    nearest = [gpu for gpu, name in names.items() if name in close]
    raise ValueError(
        f"Invalid gpu: {typed!r}. {f'The nearest names are {_listed(nearest)}. ' * bool(nearest)}"
        f"Give one GPU's size with its unit, such as '24GB' or '80GiB', or choose from: {_listed(list(names))}."
    )


def _listed(gpus: list[Gpu]) -> str:
    return ", ".join(str(gpu.name) for gpu in gpus)


def _own_gpu(count: int) -> Gpu:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        raise ValueError("This machine has no GPU to plan for. Give gpu a name or a size, as in --gpu RTX4090 or 24GB.")
    if device.type == "mps":
        return Gpu(torch.mps.recommended_max_memory(), "Apple GPU")
    properties = map(torch.get_device_module(device).get_device_properties, range(torch.accelerator.device_count()))
    return min([Gpu(each.total_memory, each.name) for each in properties][:count])
