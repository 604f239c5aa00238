"""How much temporary memory the `torch` backend needs, and how much it may take on an accelerator."""

from __future__ import annotations

import contextlib

import torch

from leanadam.formats.coding import Coding

MOST_SCRATCH = 2**30


def bytes_per_element(coding: Coding) -> int:
    """A bound on a launch's temporaries, which the tests hold every format to."""
    return (14 + 2 * len(coding.names)) * coding.moment_dtype.itemsize


def affordable(budget: int, device: torch.device) -> int:
    """At most a quarter of the free memory, as a power of two: the allocator can then reuse the last step's blocks."""
    free = free_bytes(device)
    return budget if free is None else min(budget, 1 << (free // 8).bit_length())


def free_bytes(device: torch.device) -> int | None:
    """Counts what torch's allocator has cached, since that is as good as free. `None` if there is no telling."""
    with contextlib.suppress(AttributeError, RuntimeError):  # some XPUs refuse the call
        module = torch.get_device_module(device)
        if device.type == "mps":
            return max(int(module.recommended_max_memory() - module.current_allocated_memory()), 0)
        return int(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))
    return None
