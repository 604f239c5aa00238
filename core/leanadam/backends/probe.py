"""Checks a backend on a kind of device before its first step there, by one small step against the CPU's.

The formats lean on what devices differ in: integers that wrap, exact floor division, and floats read as their bits. A
device that got one of these wrong would raise nothing, and train badly.
"""

from __future__ import annotations

import torch
from torch import Tensor

from leanadam.backends.base import Backend, Factors, Scalars, Work
from leanadam.backends.reference import TorchBackend
from leanadam.formats.coding import Coding
from leanadam.formats.factors import COLUMNS, ROWS, TOTALS
from leanadam.formats.stored import Stored
from leanadam.options.groups import completed, read_group
from leanadam.rules import Rule
from leanadam.rules.transform import DIRECTION_DTYPE
from leanadam.tensors.shards import Shard

_CPU = torch.device("cpu")
_SHAPE = (16, 300)  # with a short block in each row

# A root or a quotient may differ in its last bit, and then a rounding now and then falls the other way.
_TOLERANCE, _MOST_DIFFERENT = 1e-4, 0.02

_passed: set[object] = set()


def check_step(
    backend: Backend, device: torch.device, rule: Rule, coding: Coding, dtype: torch.dtype, grad_dtype: torch.dtype
) -> None:
    """Raises RuntimeError if the results differ. It runs once in a process for each kind of step."""
    kind = type(backend), device.type, rule.kernel, coding, dtype, grad_dtype
    if device.type in ("cpu", "cuda") or kind in _passed:
        return
    generator = torch.Generator(_CPU).manual_seed(0)
    works = [_work(coding, dtype, grad_dtype, stream, generator) for stream in (1, 2)]
    if rule.stage == "commit":
        works = [work._replace(direction=work.grad.flip(0).to(DIRECTION_DTYPE)) for work in works]
    _step(TorchBackend(), rule, works, count=0)  # which leaves the second step something to decode
    works = [work._replace(grad=work.grad.roll(1)) for work in works]
    visitors = [_moved(work, device) for work in works]
    _step(TorchBackend(), rule, works, count=1)
    _step(backend, rule, visitors, count=1)
    for work, visitor in zip(works, visitors, strict=True):
        results = _results(work), _results(_moved(visitor, _CPU))
        for name, expected, found in zip(("weights", *coding.names), *results, strict=True):
            is_close = torch.isclose(found, expected, rtol=_TOLERANCE, atol=0)
            if (share := 1 - float(is_close.sum()) / len(is_close)) > _MOST_DIFFERENT:
                raise RuntimeError(f"a trial step's {name} differed from the CPU's in {share:.0%} of the elements")
    _passed.add(kind)


def _work(coding: Coding, dtype: torch.dtype, grad_dtype: torch.dtype, stream: int, generator: torch.Generator) -> Work:
    weights, grad = torch.randn(2, *_SHAPE, generator=generator, dtype=torch.float32, device=_CPU) * 0.01
    state = Stored.empty(coding, Shard.whole(_SHAPE), _CPU, dtype, stream=stream)
    state = state._replace(tensors={spec.name: spec.zeros(state.layout, _CPU) for spec in coding.specs})
    for spec in (spec for spec in coding.specs if spec.is_shared):
        state.tensors[spec.name].fill_(1e-6)
    return Work(weights.to(dtype), grad.to(grad_dtype), state, 0).cut(next(state.tiles(weights.numel())))


def _step(backend: Backend, rule: Rule, works: list[Work], count: int) -> None:
    decouples = {"decoupled_weight_decay": works[0].state.coding.is_factored}
    group = completed({"rule": rule.name, "lr": 1e-3, "weight_decay": 1.0, **decouples}, {})
    hyperparameters = read_group(group).hyperparameters
    values = torch.tensor([rule.scalars(hyperparameters, count + 1, 1.0)], dtype=torch.float64, device=_CPU)
    scalars = Scalars(values, torch.tensor([count], device=_CPU))
    if works[0].state.coding.is_factored:  # the factors stay as they are
        columns, rows, total = (works[0].state.tensors[spec.name].view(-1) for spec in (COLUMNS, ROWS, TOTALS))
        starts = torch.tensor([[len(columns), 0, len(columns) + len(rows)]], device=_CPU)
        scalars.take_factors(Factors(torch.cat([columns, rows, total.expand(4)]), starts))
    for batch in [works] if backend.takes_batches else [[work] for work in works]:
        backend.prepare(rule, batch)(batch, scalars)


def _moved(work: Work, device: torch.device) -> Work:
    state = work.state.map(lambda tensor: tensor.to(device))._replace(device=device)
    direction = None if work.direction is None else work.direction.to(device)
    return Work(work.weights.to(device), work.grad.to(device), state, work.row, direction)


def _results(work: Work) -> list[Tensor]:
    return [work.state.coding.weights.load(work.weights, work.state.tensors), *work.state.decode(2)]
