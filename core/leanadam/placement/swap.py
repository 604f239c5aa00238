"""State rests in pinned host memory, and visits the device for its update, in its stored format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from leanadam.backends import Work
from leanadam.formats.stored import Stored
from leanadam.options.keywords import Settings
from leanadam.placement.host_memory import pinned, require_host_memory
from leanadam.placement.pools import Pool
from leanadam.placement.resident import Placement, lacking
from leanadam.placement.ring import scratch_share
from leanadam.tensors.specs import TensorSpec


class Swap(Placement):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.scratch_budget = scratch_share(settings)
        self._pool = Pool()

    def share_out(self, states: Sequence[Stored], others: Iterable[Stored] = ()) -> list[Stored]:
        """The first parameters stay. Their gradients come last, when no backward pass is left to hide a copy."""
        taken: Counter[torch.device] = Counter()
        for other in (other for other in others if other.is_resident):
            taken[other.device] += self._swappable_bytes(other)
        shared = []
        for state in states:
            allowed = 0 if state.device.type == "cpu" else self._resident_bytes(state.device)
            stays = allowed > 0 and taken[state.device] + self._swappable_bytes(state) <= allowed
            if stays:
                taken[state.device] += self._swappable_bytes(state)
            shared.append(state if stays == state.is_resident else state._replace(is_resident=stays))
        return shared

    def reserve(self, states: Sequence[Stored]) -> None:
        swapped = [(spec, state) for spec, state in lacking(states) if self._usual_tier(spec, state) == "host"]
        require_host_memory(sum(spec.nbytes(state.layout) for spec, state in swapped))
        super().reserve(states)
        to_pin = [(spec.nbytes(state.layout), state.device) for spec, state in swapped if self._pool_for(spec, state)]
        self._pool.fill(pinned([size for size, _ in to_pin], self.conveyor(to_pin[0][1]).device) if to_pin else [])

    def _resident_bytes(self, device: torch.device) -> int:
        return self._settings["resident_bytes"] or 0

    def _swappable_bytes(self, state: Stored) -> int:
        return sum(spec.nbytes(state.layout) for spec in state.coding.specs if self._may_leave(spec))

    def _may_leave(self, spec: TensorSpec) -> bool:
        keys = self._settings["state_keys"]
        return not spec.is_shared and (keys is None or not spec.moments or any(name in keys for name in spec.moments))

    def _usual_tier(self, spec: TensorSpec, state: Stored) -> str:
        return "host" if not state.is_resident and self._may_leave(spec) else super()._usual_tier(spec, state)

    def _pool_for(self, spec: TensorSpec, state: Stored) -> Pool | None:
        if state.device.type == "cpu" or self._usual_tier(spec, state) != "host":
            return super()._pool_for(spec, state)
        return self._pool if state.layout.size and not spec.resizes else None

    def _swaps(self, works: Sequence[Work]) -> bool:
        return not all(work.state.is_resident for work in works)
