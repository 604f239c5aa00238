"""A swap that keeps as much state on each device as the rest of the run leaves room for."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from leanadam.formats.stored import Stored
from leanadam.options.checks import readable_size
from leanadam.options.keywords import Settings
from leanadam.placement.device import Usage
from leanadam.placement.ring import DEFAULT_BUFFER_BYTES
from leanadam.placement.swap import Swap

_LOG = logging.getLogger("leanadam")
_ALL = 2**62


@dataclass
class _Choice:
    resident_bytes: int
    needed: int
    """The most that the process has needed beside the state."""
    seen: Usage
    is_told: bool = False


class Auto(Swap):
    """It only reads torch's peak, and never resets it: that figure is the user's."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._choices: dict[torch.device, _Choice] = {}
        self._devices: set[torch.device] = set()
        self._held: Counter[torch.device] = Counter()

    def share_out(self, states: Sequence[Stored], others: Iterable[Stored] = ()) -> list[Stored]:
        shared = super().share_out(states, others := list(others))
        self._held, total = Counter(), Counter[torch.device]()
        for state in (state for state in (*others, *shared) if state.device.type != "cpu"):
            self._devices.add(state.device)
            total[state.device] += self._swappable_bytes(state)
            self._held[state.device] += self._swappable_bytes(state) * state.is_resident
        for device, choice in self._choices.items():
            if total[device] and not choice.is_told:
                choice.is_told = True
                _tell(device, choice, self._held[device], total[device])
        return shared

    def review(self, params: Iterable[Tensor], after_backward: bool) -> bool:
        if after_backward and not self._choices:
            self._devices = {param.device for param in params if param.device.type != "cpu"}
        devices = self._devices if after_backward else self._choices
        return not self._is_parked and sum(map(self._review, list(devices))) > 0

    def start_afresh(self) -> None:
        """A loader may have taken a step with no backward pass, to have state to load into."""
        self._choices.clear()

    def park(self, is_parked: bool) -> None:
        """What the device was used for while the state was away says nothing of what training needs."""
        for device, choice in self._choices.items() if self._is_parked else ():
            choice.seen = self.conveyor(device).device.usage() or choice.seen
        super().park(is_parked)

    def _resident_bytes(self, device: torch.device) -> int:
        return self._choices[device].resident_bytes if device in self._choices else 0

    def _review(self, device: torch.device) -> bool:
        conveyor, choice, held = self.conveyor(device), self._choices.get(device), self._held[device]
        if (usage := conveyor.device.usage()) is None:  # as on MPS, whose memory is the host's
            self._choices.setdefault(device, _Choice(_ALL, 0, Usage(0, 0, 0)))
            return choice is None
        needed = choice.needed if choice else usage.peak - held
        if choice and usage.peak != choice.seen.peak:  # else it may be from when more state was held
            needed = max(needed, usage.peak - held - conveyor.size)
        share, spare = self._settings["mem_fraction_static"], usage.available - needed
        buffers = self._settings["buffer_bytes"] or DEFAULT_BUFFER_BYTES
        fitting = max(int(share * spare) - buffers, 0)
        if choice and held and usage.failures > choice.seen.failures:
            fitting = min(fitting, held // 2)
        # Half of the margin may be used up first, so that state doesn't move at every slightly longer batch.
        elif choice and held <= max((1 + share) / 2 * spare - buffers, 0):
            choice.resident_bytes = min(choice.resident_bytes, max(fitting, held))
            choice.needed, choice.seen = needed, usage
            return False
        self._choices[device] = _Choice(fitting, needed, usage)
        return True


def _tell(device: torch.device, choice: _Choice, held: int, total: int) -> None:
    reason = "This device doesn't say how much memory is free."
    if choice.resident_bytes != _ALL:
        needed, available = map(readable_size, (choice.needed, choice.seen.available))
        reason = f"The rest of the run has needed {needed} of {available} there."
    _LOG.warning(  # the least level that is shown by default
        f"leanadam keeps {readable_size(held)} of {readable_size(total)} of optimizer state on {device}, as "
        f"placement='swap' with resident_bytes={held} would. {reason}"
    )
