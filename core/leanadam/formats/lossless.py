"""The lossless formats: fp32 or bf16 state, bit for bit, in less room.

Mantissas are noise and are kept as they are. Each value's top byte goes into pages, which are rewritten at every step
and are as long as they need to be.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from leanadam.floats import bf16_to_bits, from_bits, to_bits
from leanadam.formats import pages
from leanadam.formats.base import Format, StateTile, moment_names
from leanadam.formats.dense import rounded_to_bf16
from leanadam.layout import Per, TensorSpec
from leanadam.noise import Noise
from leanadam.rules import Moments

PAGE = 2**18


@dataclass(frozen=True, eq=False)
class Lossless(Format):
    keeps_low_half: bool

    def block_size(self, requested: int | None) -> int:
        return PAGE

    def specs(self, amsgrad: bool) -> tuple[TensorSpec, ...]:
        parts = [("high", Per.PAGE, 1), ("middle", Per.ELEMENT, 1), ("low", Per.ELEMENT, 2)][: 2 + self.keeps_low_half]
        return tuple(
            TensorSpec(f"{name}_{part}", torch.uint8, per, width, (name,))
            for name in moment_names(amsgrad)
            for part, per, width in parts
        )

    def decode(self, state: StateTile, noise: Noise) -> Moments:
        names = moment_names(state.amsgrad)
        symbols = {name: read_symbols(state, f"{name}_high") for name in names}
        moments = []
        for name in names:
            high = symbols[name] if name == "exp_avg_sq" else symbols[name] + symbols["exp_avg_sq"]
            middle = state.tensors[f"{name}_middle"].int()
            if name == "exp_avg":
                bits = ((middle & 0x80) << 24) | (high.int() << 23) | ((middle & 0x7F) << 16)
            else:
                bits = (high.int() << 24) | (middle << 16)
            if self.keeps_low_half:
                bits |= state.tensors[f"{name}_low"].view(torch.int16).int() & 0xFFFF
            moments.append(from_bits(bits))
        return Moments(*moments)

    def encode(self, moments: Moments, state: StateTile, noise: Noise) -> None:
        if self.keeps_low_half:
            patterns = [to_bits(moment) for moment in moments.present()]
        else:
            patterns = [bf16_to_bits(moment) for moment in rounded_to_bf16(moments, noise)]
        squares_high = (patterns[1] >> 24).byte()
        for name, bits in zip(moment_names(state.amsgrad), patterns, strict=True):
            if self.keeps_low_half:
                state.tensors[f"{name}_low"].view(torch.int16).copy_(bits)
            if name == "exp_avg":  # its sign is noise too, so it goes with the mantissa
                high, middle = bits >> 23, ((bits >> 24) & 0x80) | ((bits >> 16) & 0x7F)
            else:
                high, middle = bits >> 24, bits >> 16
            state.tensors[f"{name}_middle"].copy_(middle)
            # The top byte of exp_avg_sq is half its exponent, which is about the exponent of exp_avg.
            symbols = squares_high if name == "exp_avg_sq" else high.byte() - squares_high
            for index, part in enumerate(symbols.split(PAGE)):
                state.tensors[f"{name}_high"][index] = pages.pack(part)

    def damage(self, state: StateTile) -> str | None:
        for name in (f"{moment}_high" for moment in moment_names(state.amsgrad)):
            stored = state.tensors[name]
            if not isinstance(stored, Tensor) and not all(map(pages.is_whole, stored, _page_sizes(state))):
                return f"a page of '{name}' is not as long as its headers say"
        return None


def read_symbols(state: StateTile, name: str) -> Tensor:
    stored = state.tensors[name]
    if isinstance(stored, Tensor):  # unpacked, for a sharded checkpoint
        return stored
    return torch.cat(list(map(pages.unpack, stored, _page_sizes(state))))


def _page_sizes(state: StateTile) -> list[int]:
    return [min(PAGE, state.size - start) for start in range(0, state.size, PAGE)]


LOSSLESS = Lossless("lossless", 8, keeps_low_half=True)
LOSSLESS_BF16 = Lossless("lossless_bf16", 9, keeps_low_half=False)
