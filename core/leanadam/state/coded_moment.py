"""What `entry["exp_avg"]` stands for where the entry holds codes."""

from __future__ import annotations

import torch
from torch import Tensor

from leanadam.state.convert import decode_into
from leanadam.state.live import read_codes
from leanadam.state.owner import Owner
from leanadam.state.shown import Kept, unwrapped
from leanadam.tensors.stand_in import StandIn

_CPU = torch.device("cpu")


class CodedMoment(Kept):
    """Decodes a moment for each read, until it is written to or replaced. From then on it keeps values on the host."""

    def __init__(self, entry: Owner, name: str) -> None:
        assert entry.stored
        self._name, self._device = name, entry.stored.device
        zero = torch.zeros((), dtype=entry.stored.coding.moment_dtype, device=_CPU)
        self._zeros = zero.expand(entry.stored.layout.shape)
        self.follow(entry)

    def follow(self, entry: Owner) -> None:
        """From now on it is the entry's moment. Any values that it kept have been encoded there."""
        super().__init__(self._zeros)
        self._entry: Owner | None = entry

    def detach(self) -> None:
        """From now on it keeps the values that the moment has now."""
        self.values, self._entry = self.as_kept(), None

    def stand_in(self) -> StandIn:
        return self.on(self._device)

    def as_kept(self) -> Tensor:
        return self.values if self._entry is None else self.read(_CPU)

    def read(self, device: torch.device) -> Tensor:
        if (entry := self._entry) is None:
            return super().read(device)
        entry.claim()
        with torch.inference_mode(False):
            values = torch.zeros(self._zeros.shape, dtype=self._zeros.dtype, device=device)
        if (dense := dict.get(entry, self._name)) is not None:  # its group has changed format
            return values.copy_(unwrapped(dense))
        decode_into({self._name: values}, read_codes(dict(entry), entry.shard, entry.rule, values))
        return values

    def write(self, values: Tensor) -> None:
        """The first write lists it in the entry, as if the user had assigned it."""
        with torch.inference_mode(False):
            self.values = values.cpu() if values.any() else self._zeros  # a reset takes no memory
        if (entry := self._entry) is not None:
            entry.mark_edited()
            dict.__setitem__(entry, self._name, self.stand_in())
            self._entry = None
