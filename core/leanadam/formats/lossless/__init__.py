"""The lossless formats: fp32 or bf16 state, bit for bit, in less room.

Mantissas are noise and are kept as they are. Each value's top byte becomes a symbol, and symbols are packed into pages,
which are rewritten at every step and are as long as they need to be.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from leanadam.formats.base import Format
from leanadam.formats.buffers import AdamPair, Buffers, moment_names
from leanadam.formats.dense import rounded_to_bf16
from leanadam.formats.lossless import codec
from leanadam.formats.lossless.pages import PAGE, PagesSpec, page_sizes
from leanadam.tensors.floats import bf16_to_bits, from_bits, low_bits, to_bits
from leanadam.tensors.noise import Noise
from leanadam.tensors.specs import TensorSpec

if TYPE_CHECKING:
    from leanadam.formats.stored import Stored


@dataclass(frozen=True, eq=False)
class Lossless(Format):
    keeps_low_half: bool

    def block_size(self, requested: int | None) -> int:
        return PAGE

    def specs(self, buffers: Buffers) -> tuple[TensorSpec, ...]:
        specs: list[TensorSpec] = []
        for name in moment_names(buffers):
            specs.append(PagesSpec(f"{name}_high", torch.uint8, 1, (name,), per_block=True))
            specs.append(TensorSpec(f"{name}_middle", torch.uint8, 1, (name,)))
            specs += [TensorSpec(f"{name}_low", torch.uint8, 2, (name,))] * self.keeps_low_half
        return tuple(specs)

    def decode(self, tile: Stored, noise: Noise) -> list[Tensor]:
        symbols = {
            spec.moments[0]: spec.for_each_element(tile.tensors[spec.name], tile.layout).view(-1).int()
            for spec in tile.coding.moment_specs
            if spec.per_block
        }
        moments = []
        for name in tile.coding.names:
            high = symbols[name] if name == "exp_avg_sq" else (symbols[name] + symbols["exp_avg_sq"]) & 0xFF
            middle = tile.tensors[f"{name}_middle"].int()
            if name == "exp_avg":
                bits = ((middle & 0x80) << 24) | (high << 23) | ((middle & 0x7F) << 16)
            else:
                bits = (high << 24) | (middle << 16)
            if self.keeps_low_half:
                bits |= tile.tensors[f"{name}_low"].view(torch.int16).int() & 0xFFFF
            moments.append(from_bits(bits))
        return moments

    def encode(self, moments: Sequence[Tensor], tile: Stored, noise: Noise) -> None:
        if self.keeps_low_half:
            patterns = [to_bits(moment) for moment in moments]
        else:
            patterns = [bf16_to_bits(moment) for moment in rounded_to_bf16(moments, noise)]
        squares_high = patterns[1] >> 24
        for name, bits in zip(tile.coding.names, patterns, strict=True):
            if self.keeps_low_half:
                tile.tensors[f"{name}_low"].view(torch.int16).copy_(low_bits(bits, torch.int16))
            if name == "exp_avg":  # its sign is noise too, so it goes with the mantissa
                high, middle = bits >> 23, ((bits >> 24) & 0x80) | ((bits >> 16) & 0x7F)
            else:
                high, middle = bits >> 24, bits >> 16
            tile.tensors[f"{name}_middle"].copy_(middle & 0xFF)
            # The top byte of exp_avg_sq is half its exponent, which is about the exponent of exp_avg.
            symbols = ((high if name == "exp_avg_sq" else high - squares_high) & 0xFF).byte()
            for index, part in enumerate(symbols.split(PAGE)):
                tile.tensors[f"{name}_high"][index] = codec.pack(part)

    def damage(self, tile: Stored) -> str | None:
        for name in tile.coding.resized:
            if not all(map(codec.is_whole, tile.tensors[name], page_sizes(tile.layout.size))):
                return f"a page of '{name}' is not as long as its headers say"
        return None


LOSSLESS = Lossless("lossless", {AdamPair: 8}, keeps_low_half=True)
LOSSLESS_BF16 = Lossless("lossless_bf16", {AdamPair: 9}, keeps_low_half=False)
