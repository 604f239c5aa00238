"""The options of the placements, checked."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from leanadam.choices import integer, number, one_of
from leanadam.formats import moment_names

PlacementName = Literal["device", "swap", "cpu", "disk"]

DEFAULT_BUFFER_BYTES = 256 * 2**20
_LEAST_BUFFER_BYTES = 2**20

# Given to another placement, these would do nothing.
_BELONGS_TO = {"buffer_bytes": ("swap", "cpu", "disk"), "state_keys": ("swap",), "offload_dir": ("disk",)}


class Settings(NamedTuple):
    placement: str
    buffer_bytes: int | None
    mem_fraction_static: float
    state_keys: Sequence[str] | None
    cpu_threads: int | None
    offload_dir: str | os.PathLike[str] | None

    def checked(self, offloads_gradients: bool = False) -> Settings:
        placement = one_of("placement", self.placement, get_args(PlacementName))
        for option, owners in _BELONGS_TO.items():
            is_used = placement in owners or (option == "buffer_bytes" and offloads_gradients)
            if getattr(self, option) is not None and not is_used:
                raise ValueError(f"{option} is for placement={' or '.join(map(repr, owners))}, not '{placement}'.")
        if placement == "disk" and not self.offload_dir:
            raise ValueError("placement='disk' needs offload_dir: a folder on a fast local disk.")
        if not 0 < number("mem_fraction_static", self.mem_fraction_static) <= 1:
            raise ValueError(f"Invalid mem_fraction_static: {self.mem_fraction_static}. It must be over 0, up to 1.")

        budget, keys, threads = self.buffer_bytes, self.state_keys, self.cpu_threads
        keys = moment_names(amsgrad=True) if keys is None else [keys] if isinstance(keys, str) else keys
        return self._replace(
            placement=placement,
            buffer_bytes=None if budget is None else integer("buffer_bytes", budget, _LEAST_BUFFER_BYTES, 2**50),
            state_keys=tuple(one_of("name in state_keys", key, moment_names(amsgrad=True)) for key in keys),
            cpu_threads=None if threads is None else integer("cpu_threads", threads, 1, 4096),
        )
