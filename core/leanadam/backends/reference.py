"""The `torch` backend: the specification that the kernels are held to. It runs on any device.

On an accelerator each operation has a fixed cost, so tiles are as large as memory allows and small works are joined.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leanadam.backends.base import Factors, FactorSums, Launch, Scalars, Work
from leanadam.backends.scratch import MOST_SCRATCH, affordable, bytes_per_element
from leanadam.formats.coding import Coding
from leanadam.formats.factor_sums import factor_sums
from leanadam.formats.factors import second_moment
from leanadam.formats.stored import Stored
from leanadam.rules import Rule
from leanadam.rules.base import SQUARE_GAIN
from leanadam.tensors.layout import TILE, Layout
from leanadam.tensors.noise import Noise
from leanadam.tensors.ranges import joined, read_range
from leanadam.tensors.shifts import fast_shifts
from leanadam.tensors.subclasses import plain

_Write = Callable[[], object]

_SUMMED = 2**22  # bytes at a time. It is fixed, since the order of a sum shows in its last bits


class TorchBackend:
    name = "torch"
    takes_batches, takes_device_scalars = True, False

    def __init__(self, scratch_budget: int = MOST_SCRATCH) -> None:
        self._scratch_budget = scratch_budget

    def most_elements(self, coding: Coding, device: torch.device) -> int | None:
        if device.type == "cpu":  # small tiles stay in the cache
            return TILE
        return max(affordable(self._scratch_budget, device) // bytes_per_element(coding) // TILE, 1) * TILE

    def scratch_bytes(self, states: Sequence[Stored]) -> int:
        """The most that a step of these takes beside them, which are all on one device."""
        needs = [(bytes_per_element(each.coding), each.layout.size * each.layout.padding) for each in states]
        budget = TILE * max(needs)[0] if states[0].device.type == "cpu" else self._scratch_budget
        return max(min(budget, int(sum(cost * size for cost, size in needs))), _SUMMED)

    def prepare(self, rule: Rule, works: Sequence[Work]) -> Launch:
        return functools.partial(self._launch, rule)

    def prepare_factor_sums(self) -> FactorSums:
        """These take any gradient, contiguous or not."""
        return self._sum_factors

    def sum_squares(self, tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
        return _sum_squares(tensors, finite_only)

    def _sum_factors(self, works: Sequence[Work], scalars: Scalars, sums: Factors) -> None:
        for _, grad, state, row, _ in works:
            squares = functools.partial(_squares, grad, scalars.values[row, SQUARE_GAIN].float())
            limit = self.most_elements(state.coding, grad.device) or TILE
            factor_sums(squares, state.layout, list(sums.of(row, state.layout).values()), limit)

    def _launch(self, rule: Rule, works: Sequence[Work], scalars: Scalars) -> None:
        """It works into scratch and writes last, so that nothing has changed if it runs out of memory."""
        groups: dict[object, list[Work]] = defaultdict(list)
        for number, work in enumerate(works):
            stands_alone = work.state.coding.resized or work.state.row_gap or work.state.coding.is_factored
            groups[number if stands_alone else (_kind(work), *scalars.rows[work.row][0])].append(work)
        with fast_shifts(works[0].weights.device):
            writes = [write for group in groups.values() for write in self._step(rule, group, scalars)]
        for write in writes:
            write()

    def _step(self, rule: Rule, works: Sequence[Work], scalars: Scalars) -> list[_Write]:
        """Steps works of one kind as if they were one."""
        c, state = rule.ScalarRow(*scalars.rows[works[0].row][0]), _joined_state([work.state for work in works])
        old_noise, noise = (
            Noise.joined([work.state.noise(scalars.rows[work.row][1] + ahead) for work in works]) for ahead in (0, 1)
        )
        coding = state.coding
        moments: Sequence[Tensor] = coding.format.decode(state, old_noise)
        factors = scalars.factors.of(works[0].row, state.place.whole) if scalars.factors else {}
        if scalars.roots:
            roots = scalars.roots.of(works[0].row, state.place.whole)
            moments = moments[0], second_moment(roots, state.place, state.layout)
        wide = coding.weights.load(joined([work.weights for work in works]), state.tensors)
        grad = joined([work.grad for work in works])
        if transformed := [work.direction for work in works if work.direction is not None]:
            own, moments = rule.update(wide, grad.to(wide.dtype), moments, c)
            wide = wide * c.decay - (joined(transformed) + own * 0) * c.step_size  # which keeps a NaN of its own
        else:
            wide, moments = self._apply_rule(rule, wide, grad, moments, c)
        del grad  # a copy, which the declared scratch has no room for while encoding
        if rule.stage == "propose":
            return _writes(Tensor.copy_, [work.weights for work in works], wide)
        moments, state = coding.format.limit_outliers(moments, state), state.map(torch.empty_like)
        coding.format.encode(moments, state._replace(tensors={**state.tensors, **factors}), noise)
        writes: list[_Write] = []
        if c.moves_weights:
            weights = torch.empty_like(wide, dtype=works[0].weights.dtype)
            coding.weights.store(wide, weights, state.tensors, noise)
            writes += _writes(Tensor.copy_, [work.weights for work in works], weights)
        for spec in (each for each in (coding.specs if c.moves_weights else coding.moment_specs) if not each.is_shared):
            writes += _writes(spec.adopt, [work.state.tensors[spec.name] for work in works], state.tensors[spec.name])
        return writes

    def _apply_rule(
        self, rule: Rule, weights: Tensor, grad: Tensor, moments: Sequence[Tensor], c: Any
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The new weights and moments. It may write only to `weights` that were widened from 16 bits."""
        direction, moments = rule.update(weights, grad.to(weights.dtype), moments, c)
        return weights * c.decay - direction * c.step_size, moments


def _kind(work: Work) -> object:
    """Works of one kind can be laid end to end."""
    return work.state.coding, _columns(work.state.layout), work.weights.dtype, work.grad.dtype


def _columns(layout: Layout) -> int:
    """Of the narrowest layout that has the same blocks."""
    return layout.columns if layout.columns % layout.block_size else layout.block_size


def _joined_state(states: Sequence[Stored]) -> Stored:
    """Its place in the random stream is only the first state's."""
    first, columns = states[0], _columns(states[0].layout)
    if len(states) == 1:
        return first
    layout = Layout((sum(each.layout.size for each in states) // columns, columns), first.layout.block_size, True)
    tensors = {name: torch.cat([each.tensors[name] for each in states]) for name in first.tensors}
    return first._replace(layout=layout, tensors=tensors)


def _writes(write: Callable[[Any, Any], object], targets: Sequence[Any], result: Any) -> list[_Write]:
    parts = [result] if len(targets) == 1 else result.split(list(map(len, targets)))
    return [functools.partial(write, target, part) for target, part in zip(targets, parts, strict=True)]


def _squares(grad: Tensor, gain: Tensor, start: int, stop: int) -> Tensor:
    return (plain(read_range(grad, start, stop)).float() * gain).square_()


def _sum_squares(tensors: Sequence[Tensor], finite_only: bool) -> Tensor:
    # Not every accelerator has fp64.
    wide = any(tensor.is_cpu or tensor.dtype == torch.float64 for tensor in tensors)
    totals = torch.zeros(len(tensors), 2, dtype=torch.float64 if wide else torch.float32, device=tensors[0].device)
    # One buffer for all: a temporary for each tile would fragment the host's heap by many times its size.
    scratch = totals.new_empty(_SUMMED // totals.itemsize)
    for tensor, squares, count in zip(tensors, totals[:, 0].unbind(), totals[:, 1].unbind(), strict=True):
        for part in tensor.view(-1).split(len(scratch)):
            values = scratch[: len(part)].copy_(part)
            if finite_only:  # a product with zero is NaN unless the value is finite
                count.add_(values.mul_(0).add_(1).nan_to_num_(0).sum())
                values.copy_(part).nan_to_num_(0, 0, 0)
            squares.add_(values.mul_(values).sum())
        if not finite_only:
            count.fill_(tensor.numel())
    return totals
