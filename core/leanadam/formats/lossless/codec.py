"""A byte codec for values that lie close to their neighbours. `docs/formats.md` gives the bytes.

Each group of 16 keeps its distances from its greatest value in as many bit planes as they need. Sixteen groups make a
chunk, which keeps the groups' greatest values in the same way, and has a header of fixed size. Headers come first, so
that a prefix sum finds every group at once.
"""

from __future__ import annotations

import torch
from torch import Tensor

from leanadam.tensors.layout import ceil_div

CHUNK, HEADER_BYTES = 256, 8
"""A page has a header for each chunk of elements, and then at most a byte for each element of a chunk."""

_GROUP = 16
_WIDTH_PLANES = 3  # of a header; 7 stands for a width of 8


def pack(symbols: Tensor) -> Tensor:
    """The page for a flat uint8 tensor."""
    missing = -len(symbols) % CHUNK
    groups = torch.cat([symbols, symbols[-1:].expand(missing)]).view(-1, _GROUP, _GROUP)
    tops = groups.amax(2)
    top = tops.amax(1, keepdim=True)
    widths = _bit_length(tops - groups.amin(2))
    widths = widths + (widths == 7)
    offset_width = _bit_length((top - tops).amax(1, keepdim=True))

    # A chunk never takes more than its bytes: eight planes hold the distance from anything.
    plain = offset_width + widths.sum(1, keepdim=True) > 8 * _GROUP
    widths, offset_width = torch.where(plain, 8, widths), torch.where(plain, 0, offset_width)
    tops = torch.where(plain, top, tops)

    width_planes = _transpose_bits(widths - (widths == 8).byte()).view(-1, 2, 8)[:, :, :_WIDTH_PLANES]
    headers = torch.cat([top, offset_width, width_planes.flatten(1)], dim=1)
    distances = torch.cat([tops.unsqueeze(2) - groups, (top - tops).unsqueeze(1)], dim=1)
    kept = _kept_planes(torch.cat([widths, offset_width], dim=1))
    # Not every accelerator can gather from uint8.
    return torch.cat([headers.view(-1), _transpose_bits(distances).int().masked_select(kept).byte()])


def unpack(page: Tensor, size: int) -> Tensor:
    """The `size` symbols of a page that `is_whole`."""
    top, widths, body = _read_headers(page, size)
    kept = _kept_planes(widths)
    planes = torch.zeros(kept.shape, dtype=torch.uint8, device=page.device).masked_scatter_(kept, body)
    distances = _transpose_bits(planes).view(-1, _GROUP + 1, _GROUP)
    return ((top - distances[:, -1]).unsqueeze(2) - distances[:, :-1]).view(-1)[:size]


def is_whole(page: Tensor, size: int) -> bool:
    """Whether the page is as long as its headers say."""
    if len(page) < ceil_div(size, CHUNK) * HEADER_BYTES:
        return False
    _, widths, body = _read_headers(page, size)
    return bool(widths.max() <= 8) and len(body) == 2 * int(widths.sum())


def _read_headers(page: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each chunk's greatest value and its 17 widths, and the rest of the page."""
    chunks = ceil_div(size, CHUNK)
    headers = page[: chunks * HEADER_BYTES].reshape(chunks, HEADER_BYTES)
    planes = torch.zeros(chunks, 2, 8, dtype=torch.uint8, device=page.device)
    planes[:, :, :_WIDTH_PLANES] = headers[:, 2:].view(chunks, 2, _WIDTH_PLANES)
    widths = _transpose_bits(planes).view(chunks, _GROUP)
    widths = torch.cat([widths + (widths == 7), headers[:, 1:2]], dim=1)
    return headers[:, :1], widths, page[chunks * HEADER_BYTES :]


def _bit_length(values: Tensor) -> Tensor:
    powers = torch.tensor([2**bit for bit in range(8)], dtype=torch.uint8, device=values.device)
    return (values.unsqueeze(-1) >= powers).sum(-1, dtype=torch.int32).byte()


def _kept_planes(widths: Tensor) -> Tensor:
    planes = torch.arange(8, dtype=torch.int32, device=widths.device).byte().repeat(2)
    return (planes < widths.unsqueeze(-1)).view(-1)


def _transpose_bits(values: Tensor) -> Tensor:
    """Makes bit `k` of byte `j` bit `j` of byte `k`, in every eight bytes. It is its own inverse."""
    words = values.reshape(-1).view(torch.int64)
    for shift, mask in ((7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0)):
        swapped = (words ^ (words >> shift)) & mask
        words = words ^ swapped ^ (swapped << shift)
    return words.view(torch.uint8)
