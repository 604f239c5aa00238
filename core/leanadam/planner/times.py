"""The time that offloading adds to a step: bytes over assumed rates, less what the backward pass hides."""

from __future__ import annotations

from typing import NamedTuple

ASSUMED = "PCIe 4, host memory at 50 GB/s, a disk at 2 GB/s and 130 TFLOP/s"

_LINK, _LINK_BOTH_WAYS, _HOST_MEMORY, _DISK = 25e9, 22e9, 50e9, 2e9  # bytes a second; the link's in each direction
_GPU = 130e12  # operations a second


class Volumes(NamedTuple):
    """Of one GPU, which has a link to itself and shares the host with the others."""

    state: int
    """The bytes of state that rest off it."""
    weights: int
    """The bytes of its trained weights, and so of its gradients."""
    largest_share: float
    """Of those, in the largest tensor."""
    backward_operations: float
    gpus: int
    passes: int = 1
    """Over the state and the gradients. The first of two only reads them, and writes a direction."""


def added_seconds(options: dict[str, str], volumes: Volumes) -> float:
    """For a step with one micro-batch, beyond what it takes with state and gradients on the device."""
    state, weights, largest_share, operations, gpus, passes = volumes
    placement, gradients = options.get("placement", "device"), options.get("gradients", "keep")

    def copying(up: float, down: float) -> float:
        on_link = min(up, down) / _LINK_BOTH_WAYS + abs(up - down) / _LINK
        return max(on_link, gpus * (up + down) / _HOST_MEMORY)

    def beside_backward(seconds: float, ends: int) -> float:
        """The largest tensors are the embeddings, at the pass's ends, where nothing hides their share."""
        return max(seconds - operations / _GPU, min(ends * largest_share, 1) * seconds)

    is_offloaded = gradients == "offload"
    seconds = beside_backward(copying(0, weights), ends=1) if is_offloaded else 0.0
    if placement in ("cpu", "disk"):
        up, down = passes * weights, (passes * (2 - is_offloaded) + passes - 1) * weights
        in_memory = gpus * (up + down + passes * (3 * weights + 2 * state)) / _HOST_MEMORY  # the copies, and the update
        return seconds + max(copying(up, down), in_memory, gpus * 2 * state / _DISK * (placement == "disk"))
    swapping = copying(passes * (state + weights * is_offloaded), state)
    return seconds + (beside_backward(swapping, ends=2) if gradients == "release" else swapping)
