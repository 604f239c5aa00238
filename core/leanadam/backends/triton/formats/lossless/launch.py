"""Steps lossless state: measures the new pages in a dry run, allocates them, and only then changes anything."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from leanadam.backends.base import Scalars, Work, overlap
from leanadam.backends.triton.formats.lossless import codec
from leanadam.backends.triton.kernels import Kernel, Table, integers, upload
from leanadam.backends.triton.launch import DeviceScalars, StepLaunch
from leanadam.formats.lossless.codec import CHUNK, HEADER_BYTES
from leanadam.formats.lossless.pages import PAGE
from leanadam.rules import Rule
from leanadam.rules.base import MOVES_WEIGHTS
from leanadam.tensors.layout import ceil_div

MOST_ELEMENTS = 2**27
"""In a launch, which waits for the device once, and holds the new pages beside the old ones."""

_CHUNKS = 128  # for a program
MEASURE_OLD_PAGES = Kernel(codec.measure_old_pages, {"CHUNKS": _CHUNKS}, warps=2)


@functools.cache
def rehearse(device: torch.device) -> None:
    """On a page with no chunks."""
    entry = torch.zeros(codec.ENTRY.value, dtype=torch.int64, device=device)
    entry[codec.OLD.value + 2].fill_(entry.data_ptr())
    MEASURE_OLD_PAGES.run(1, Table.of([(1, (entry.data_ptr(), 0))], device).words)


def step_pages(rule: Rule, works: Sequence[Work], scalars: Scalars) -> None:
    if not (works := [work for work in works if work.state.layout.size]):
        return
    device = works[0].weights.device
    directory, launch, sent = _Directory(works, device), StepLaunch(rule, device), DeviceScalars.of(scalars, device)
    launch.point_at(directory.works)
    _dry_run(launch, works, sent)
    skipped, lengths = directory.new_lengths(sent.skipped)
    if skipped:
        return
    pages = new_pages(lengths, device)
    directory.enter(pages, lengths)
    launch.run(sent)
    following = iter(pages)
    for home in directory.homes:
        for number in range(len(home)):
            home[number] = next(following)


def new_pages(lengths: Sequence[int], device: torch.device) -> list[Tensor]:
    """Views of one buffer would be quicker to make, but `pickle` would write the whole buffer for each."""
    return list(map(torch.empty(0, dtype=torch.uint8, device=device).new_empty, lengths))


def _dry_run(launch: StepLaunch, works: Sequence[Work], scalars: DeviceScalars) -> None:
    """Leaves the weights as they were."""
    if not overlap(works):
        values = scalars.values.clone()
        values[:, MOVES_WEIGHTS].zero_()
        launch.run(scalars._replace(values=values))
        return
    # Under L2 decay, the moments of a parameter depend on the step of one that shares its memory.
    extra_bits = [work.state.tensors[spec.name] for work in works for spec in work.state.coding.weights.specs]
    saved = [(tensor, tensor.clone()) for tensor in (*(work.weights for work in works), *extra_bits)]
    launch.run(scalars)
    for tensor, before in saved:
        tensor.copy_(before)


class _Directory:
    """The entries of all the works' pages, as `codec.py` describes them."""

    def __init__(self, works: Sequence[Work], device: torch.device) -> None:
        lists = [
            (work.state.tensors[name], work.state.layout.size) for work in works for name in work.state.coding.resized
        ]
        self.homes = [pages for pages, _ in lists]
        old = [page for pages, _ in lists for page in pages]
        chunks = [count for _, size in lists for count in _chunks_of_pages(size)]
        self._bounds = integers(accumulate(chunks, initial=0))
        self._old_sums, self._new_sums = torch.zeros(2, sum(chunks) + 1, dtype=torch.int32, device=device)

        places, unknown = self._bounds[:-1] * self._old_sums.itemsize, torch.zeros_like(self._bounds[:-1])
        columns = (
            integers(chunks) * HEADER_BYTES,
            *(_addresses(old), integers([page.numel() for page in old]), places + self._old_sums.data_ptr()),
            *(unknown, unknown, places + self._new_sums.data_ptr()),
        )
        self._entries = upload(torch.stack(columns, dim=1), device)
        self._headers = columns[0]

        parts = self._entries.split([len(pages) for pages, _ in lists])
        rows = [(part.data_ptr(), ceil_div(size, CHUNK)) for part, (_, size) in zip(parts, lists, strict=True)]
        table = Table.of([(ceil_div(row[1], _CHUNKS), row) for row in rows], device)
        MEASURE_OLD_PAGES.run(table.programs, table.words)
        self._old_sums.cumsum_(0)

        following, self.works = iter(parts), []
        """With their part of the directory in place of each list of pages."""
        for work in works:
            tensors = {**work.state.tensors, **{name: next(following) for name in work.state.coding.resized}}
            self.works.append(work._replace(state=work.state._replace(tensors=tensors)))

    def new_lengths(self, skipped: Tensor) -> tuple[bool, list[int]]:
        """After the dry run. One wait for the device serves to read the flag too."""
        found = skipped.repeat(1 + len(self._bounds))
        torch.index_select(self._new_sums.cumsum_(0), 0, upload(self._bounds, found.device), out=found[1:])
        read = found.cpu()
        return bool(read[0]), (read[1:].diff() + self._headers).tolist()

    def enter(self, pages: Sequence[Tensor], lengths: Sequence[int]) -> None:
        fields = upload(torch.stack([_addresses(pages), integers(lengths)], dim=1), self._entries.device)
        self._entries[:, codec.NEW.value : codec.NEW.value + 2].copy_(fields)


def _chunks_of_pages(size: int) -> list[int]:
    whole_pages, rest = divmod(size, PAGE)
    return [PAGE // CHUNK] * whole_pages + [ceil_div(rest, CHUNK)] * (rest > 0)


def _addresses(tensors: Sequence[Tensor]) -> Tensor:
    return integers([tensor.data_ptr() for tensor in tensors])
