"""One step alone, on given gradients: the GPU's time apart from the host's, beside a plain copy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import llama
from benchmarks.contenders import make_params
from benchmarks.gpu import optimizers
from benchmarks.gpu.machine import Machine, seconds_of
from benchmarks.results import summary

_LORA_RANK = 16
_MOST_CYCLES_A_SECOND = 3e9


def shapes_of(name: str, machine: Machine) -> list[tuple[int, ...]]:
    """LoRA's are those of an adapter on each of the 8B model's matrices."""
    size = llama.SIZES["8B" if name == "LoRA" else name]
    model = llama.Llama(size if machine.is_real else llama.toy(size))
    if name != "LoRA":
        return [tuple(param.shape) for param in model.parameters()]
    matrices = (param.shape for param in model.layers.parameters() if param.dim() == 2)
    return [shape for rows, columns in matrices for shape in ((_LORA_RANK, columns), (rows, _LORA_RANK))]


def measure(machine: Machine, shapes: str, optimizer: str) -> Iterator[dict[str, Any]]:
    contender, rounds = optimizers.find(optimizer, machine), 9 if machine.is_real else 1
    torch.manual_seed(0)
    params = make_params(shapes_of(shapes, machine), contender.dtype, machine.device)
    count, weight_bytes = sum(param.numel() for param in params), sum(param.nbytes for param in params)
    source = torch.randint(256, (2**30 if machine.is_real else 2**10,), dtype=torch.uint8, device=machine.device)
    target, sample = source.clone(), params[0].detach()[:8].clone()

    before = torch.cuda.memory_allocated()
    built = contender.build(params, machine, lr=1e-3)
    for _ in range(3 if machine.is_real else 1):
        built.step()
    contender.check_backend(built, machine)
    if not 0 < (params[0].detach()[:8] - sample).abs().max().item() < 0.1:
        raise AssertionError("the weights didn't move, or moved too far")
    state_bytes = torch.cuda.memory_allocated() - before
    torch.cuda.reset_peak_memory_stats()

    totals, hosts, gpus, shares, waits = [], [], [], [], []
    for _ in range(rounds):
        host, total = _host_and_total_seconds(built.step)
        gpu, waited = _gpu_seconds(built.step, head_start=2 * host)
        copy, _ = _gpu_seconds(lambda: target.copy_(source), head_start=0)
        totals.append(1e3 * total)
        hosts.append(1e3 * host)
        gpus.append(1e3 * gpu)
        waits.append(waited)
        # A step must move weights and state both ways, and gradients one way.
        shares.append(100 * ((3 * weight_bytes + 2 * state_bytes) / gpu) / (2 * source.nbytes / copy))
    yield {
        "step ms": summary(totals),
        "host ms": statistics.median(hosts),
        "GPU ms": summary(gpus),
        "% of a copy's bandwidth": summary(shares),
        "host waits": "yes" if statistics.median(waits) else "no",
        "bytes each": state_bytes / count,
        "scratch MB": (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6,
    }
    yield _profile(built.step)  # last, since the profiler slows every later launch


def _host_and_total_seconds(step: Callable[[], object]) -> tuple[float, float]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    returned = time.perf_counter()
    torch.cuda.synchronize()
    return returned - start, time.perf_counter() - start


def _gpu_seconds(action: Callable[[], object], head_start: float) -> tuple[float, bool]:
    """Between two events, and whether the host waited for the GPU, in which case the time has gaps in it.

    The GPU first spins while the host queues all of the action, as a backward pass would keep it busy in training.
    """
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    torch.cuda._sleep(int((head_start + 0.005) * _MOST_CYCLES_A_SECOND))
    start.record()
    action()
    end.record()
    waited = start.query()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1e3, waited


def _profile(step: Callable[[], object]) -> dict[str, Any]:
    with torch.profiler.profile() as profile:
        seconds_of(step)
    microseconds = [
        event.time_range.elapsed_us()
        for event in profile.events() or ()
        if not event.is_user_annotation and not event.name.startswith(("Memcpy", "Memset"))
        if event.device_type.name == "CUDA"
    ]
    return {"launches": len(microseconds), "in kernels, ms": sum(microseconds) / 1e3}
