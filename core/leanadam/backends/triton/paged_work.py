"""Steps lossless state: unpacks its pages into scratch, steps that, and packs it into new pages."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from leanadam.backends.base import Scalars, Work
from leanadam.backends.triton import pages, work
from leanadam.backends.triton.launch import INTERPRETED, Kernel, launch, row
from leanadam.formats.lossless.codec import CHUNK, HEADER_BYTES
from leanadam.formats.lossless.pages import PAGE
from leanadam.tensors.layout import ceil_div

MOST_ELEMENTS = 2**22
"""At a time. Scratch takes up to three bytes for each, and so do old pages beside the new ones."""

_CHUNKS = 256 if INTERPRETED else 4  # for a program

KERNELS = {
    (function, measure): Kernel(function, {"CHUNKS": _CHUNKS, "MEASURE": measure}, 128)
    for function in (pages.unpack, pages.pack)
    for measure in (True, False)
}


def rehearse(device: torch.device) -> None:
    symbols = [torch.zeros(1, dtype=torch.uint8, device=device)]
    unpack(pack(symbols), symbols)


def run(batch: Sequence[Work], scalars: Scalars) -> None:
    """The batch is on one device."""
    unpacked = [
        each.state._replace(
            tensors={**each.state.tensors, **{name: _scratch(each) for name in each.state.coding.resized}}
        )
        for each in batch
    ]
    homes, symbols = [], []
    for each, state in zip(batch, unpacked, strict=True):
        for name in state.coding.resized:
            for number, part in enumerate(state.tensors[name].split(PAGE)):
                homes.append((each.state.tensors[name], number))
                symbols.append(part)
    unpack([home[number] for home, number in homes], symbols)
    work.run([each._replace(state=state) for each, state in zip(batch, unpacked, strict=True)], scalars)
    for (home, number), page in zip(homes, pack(symbols), strict=True):
        home[number] = page


def unpack(packed: Sequence[Tensor], symbols: Sequence[Tensor]) -> None:
    _launch(pages.unpack, packed, symbols, _chunk_ends(pages.unpack, packed, symbols), measure=False)


def pack(symbols: Sequence[Tensor]) -> list[Tensor]:
    """Waits for the device, to learn how long the pages are."""
    ends = _chunk_ends(pages.pack, symbols, symbols)
    lengths = (
        ceil_div(len(part), CHUNK) * HEADER_BYTES + body
        for part, body in zip(symbols, ends[:, -1].tolist(), strict=True)
    )
    packed = [symbols[0].new_empty(length) for length in lengths]
    _launch(pages.pack, packed, symbols, ends, measure=False)
    return packed


def _scratch(each: Work) -> Tensor:
    return torch.empty(each.state.layout.size, dtype=torch.uint8, device=each.weights.device)


def _chunk_ends(function: object, packed: Sequence[Tensor], symbols: Sequence[Tensor]) -> Tensor:
    lengths = torch.zeros(len(symbols), PAGE // CHUNK, dtype=torch.int32, device=symbols[0].device)
    _launch(function, packed, symbols, lengths, measure=True)
    return lengths.cumsum_(1)


def _launch(function: object, packed: Sequence[Tensor], symbols: Sequence[Tensor], ends: Tensor, measure: bool) -> None:
    addresses = range(ends.data_ptr(), ends.data_ptr() + ends.nbytes, ends.nbytes // len(ends))
    rows = [
        row(ceil_div(len(part), CHUNK * _CHUNKS), (page.data_ptr(), len(page), part.data_ptr(), len(part), address))
        for page, part, address in zip(packed, symbols, addresses, strict=True)
    ]
    launch(KERNELS[function, measure], rows, ends.device)
