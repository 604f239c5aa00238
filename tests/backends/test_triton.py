"""The Triton kernels against the `torch` backend: on a GPU with LEANADAM_TEST_DEVICE=real, or else emulated."""

import dataclasses
import itertools
import os
import sys
from unittest import mock

import pytest
import torch

import leanadam
from leanadam import backends
from leanadam.backends import Scalars, Work
from leanadam.backends.reference import TorchBackend
from leanadam.formats import FORMATS
from leanadam.formats.coding import Coding
from leanadam.formats.lossless.pages import PAGE
from leanadam.formats.stored import Stored
from leanadam.options.groups import read_group
from leanadam.rules import RULES
from leanadam.tensors.shards import Shard
from leanadam.weights import WEIGHT_MODES
from support.on_device import params_on, train_late
from support.training import assert_same, gradient, params_of, randn, relative_error, snapshot

if sys.platform != "linux":
    pytest.skip("Triton is made for Linux", allow_module_level=True)

import triton
import triton.language as tl

from leanadam.backends.triton import TritonBackend, floats, kernels, launch

ON_GPU = os.environ.get("LEANADAM_TEST_DEVICE") == "real"
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

# A GPU's fast root and division can tip a rounding the other way. The emulator's are exact, so no bit differs.
ONE_STEP_BUDGET = {"weights": 1e-4, "moments": 5e-3} if ON_GPU else {"weights": 0, "moments": 0}

# Aligned rows with a short block, rows that are not aligned, a long vector's ragged end, and fp32 state.
SHAPES = ((40, 1032), (17, 301), (4701, 7), (33,), (0, 5))
WEIGHTS = [(torch.bfloat16, mode) for mode in WEIGHT_MODES] + [(torch.float16, "stochastic"), (torch.float32, "auto")]


def copy_of(optimizer, device=DEVICE, **options):
    group = optimizer.param_groups[0]
    params = [param.detach().to(device, copy=True).requires_grad_() for param in params_of(optimizer)]
    twin = type(optimizer)(params, state=group["state"], block_size=group["block_size"], **options)
    twin.load_state_dict(snapshot(optimizer))
    return twin


def assert_agree(actual, expected, slack=1):
    for own, other in zip(params_of(actual), params_of(expected), strict=True):
        if not own.numel():
            continue
        assert relative_error(own.cpu(), other.cpu()) <= slack * ONE_STEP_BUDGET["weights"]
        for pair in zip(actual.moments(own), expected.moments(other), strict=True):
            assert relative_error(*(each.cpu() for each in pair)) <= slack * ONE_STEP_BUDGET["moments"]


@pytest.mark.parametrize(
    ("index", "state"),
    [
        pytest.param(index, state, marks=[pytest.mark.full] * (index >= len(FORMATS) or "lossless" in state))
        for index, state in enumerate([*FORMATS, "int8", "int4"])
    ],
)
def test_one_step_from_a_cpu_checkpoint_agrees_with_the_torch_backend(index, state):
    # lossless_bf16 gets the weights that it has in the other tests, which then compile no kernel of their own.
    dtype, weights = WEIGHTS[(index + 1) % len(WEIGHTS)]
    options = {"amsgrad": index % 3 == 0, "block_size": {8: 96, 9: 2048}.get(index), "weights": weights, "seed": 2**62}
    factory = [leanadam.AdamW, leanadam.Adam][index % 2]
    on_cpu = train_late(
        factory(params_on("cpu", dtype, SHAPES), state=state, backend="torch", weight_decay=0.1, **options), 2
    )
    ours = train_late(copy_of(on_cpu, backend="triton"), 1, first=2)
    assert ours.memory().tensors[0].backend.startswith("triton")
    assert_agree(ours, train_late(on_cpu, 1, first=2))
    assert_agree(copy_of(ours, "cpu", backend="torch"), on_cpu)


def work_for(weights, grad, shard, state="int8", device=DEVICE):
    """New state for a rank's part of a bf16 parameter."""
    rule, state = RULES["adam"], FORMATS[state]
    coding = Coding(state, WEIGHT_MODES["stochastic"], state.block_size(None), rule.buffers[:1])
    stored = Stored.empty(coding, shard, device, weights.dtype, seed=3, stream=-5)
    stored = stored._replace(tensors={spec.name: spec.zeros(stored.layout, device) for spec in coding.specs})
    return Work(*(each.contiguous().to(device, copy=True) for each in (weights, grad)), stored, 0)


def scalars_of(count, skipped=None):
    options = read_group(leanadam.AdamW([torch.zeros(1)], lr=1e-4).param_groups[0])
    values = torch.tensor([options.rule.scalars(options.hyperparameters, count + 1, 1.0)], dtype=torch.float64)
    return Scalars(values, torch.tensor([count]), skipped)


def stepped(backend, work):
    works = [work.cut(tile) for tile in work.state.tiles(2**30)]
    step = backend.prepare(RULES["adam"], works)
    for count in range(2):
        step(works, scalars_of(count))
    return work


def contents(work):
    return [tensor.to("cpu", copy=True) for tensor in (work.weights, *work.state.all_tensors())]


def watching_launches():
    return mock.patch.object(kernels.Kernel, "run", autospec=True, side_effect=kernels.Kernel.run)


@pytest.mark.parametrize(
    ("shape", "rows", "columns"),
    [
        ((19, 8192), slice(0, 19), slice(4096, 8192)),
        ((1001, 301), slice(501, 1001), slice(0, 301)),
        ((20, 1024), slice(10, 20), slice(256, 512)),
    ],
)
def test_a_shard_gets_the_bits_of_its_part_of_the_whole_tensor(shape, rows, columns):
    weights, grad = randn(shape, 0).bfloat16(), gradient(shape, 0, 0).bfloat16()
    part = weights[rows, columns]
    splits = tuple(round(size / own) for size, own in zip(shape, part.shape, strict=True))
    shard = Shard(shape, tuple(part.shape), (rows.start, columns.start), splits, distributed=True)
    whole = stepped(TritonBackend(), work_for(weights, grad, Shard.whole(shape)))
    ours = stepped(TritonBackend(), work_for(part, grad[rows, columns], shard))
    assert not torch.equal(ours.weights.cpu(), part)
    assert_same(contents(ours)[:3], [tensor[rows, columns] for tensor in contents(whole)[:3]])


@pytest.mark.parametrize("columns", [200, 203])
def test_a_shard_far_into_a_huge_tensor_draws_the_torch_backends_random_bits(columns):
    shard = Shard((2**24, 3 * columns), (9, columns), (2**24 - 9, columns), (2, 3), distributed=True)
    weights, grad = randn((9, columns), 0).bfloat16(), gradient((9, columns), 0, 0).bfloat16()
    ours = stepped(TritonBackend(), work_for(weights, grad, shard))
    expected = stepped(TorchBackend(), work_for(weights, grad, shard, device=torch.device("cpu")))
    assert relative_error(ours.weights.cpu(), expected.weights) <= ONE_STEP_BUDGET["weights"]


@pytest.mark.skipif(ON_GPU, reason="two of the emulator's warps stand in for one of AMD's")
def test_warps_of_64_threads_give_the_same_bits(monkeypatch):
    shape = (600, 1032)
    weights, grad = randn(shape, 0).bfloat16(), gradient(shape, 0, 0).bfloat16()
    expected = stepped(TorchBackend(), work_for(weights, grad, Shard.whole(shape), "int4"))
    monkeypatch.setattr(launch, "gpu_of", lambda device: kernels.Gpu("cuda", warp_size=64, multiprocessors=1))
    monkeypatch.setattr(launch, "rehearse", mock.Mock())
    monkeypatch.setattr(launch, "kernel_of", lambda *key, own=launch.kernel_of: dataclasses.replace(own(*key), warps=2))
    assert_same(
        contents(stepped(TritonBackend(), work_for(weights, grad, Shard.whole(shape), "int4"))), contents(expected)
    )


@pytest.mark.parametrize("state", ["int8", "lossless_bf16"])
def test_a_launch_that_is_told_to_skip_changes_nothing(state):
    work = work_for(randn((9, 600), 0).bfloat16(), randn((9, 600), 1).bfloat16(), Shard.whole((9, 600)), state)
    before, skipped = contents(stepped(TritonBackend(), work)), torch.ones(1, dtype=torch.int32, device=DEVICE)
    TritonBackend().prepare(RULES["adam"], [work])([work], scalars_of(2, skipped))
    assert_same(contents(work), before)


def test_a_table_is_sent_again_only_where_addresses_have_changed():
    optimizer = leanadam.AdamW8bit(params_on(DEVICE, shapes=[(64, 64)] * 3), backend="triton")
    twin, params = copy_of(optimizer, "cpu", backend="torch"), params_of(optimizer)
    memory, tables = torch.empty(4, 2**14, dtype=torch.bfloat16, device=DEVICE), []
    # The same gradients twice, then others, then others that are not aligned, and then new weights.
    for step, (row, offset) in enumerate([(0, 0), (0, 0), (1, 8), (2, 3), (2, 3)]):
        for index, (param, other) in enumerate(zip(params, params_of(twin), strict=True)):
            other.grad = gradient((64, 64), index, step).bfloat16()
            param.grad = memory[row, offset + 4096 * index :][:4096].view(64, 64).copy_(other.grad)
        if step == 4:
            params[1].data = params[1].detach().clone()
        with watching_launches() as run:
            optimizer.step()
        twin.step()
        tables.append(run.call_args[0][2:4])
    kept = [[old is new for old, new in zip(*pair, strict=True)] for pair in itertools.pairwise(tables)]
    assert kept == [[True, True], [True, False], [False, False], [False, False]]
    assert_agree(optimizer, twin, slack=5)


@pytest.mark.parametrize(("tiles", "programs"), [(16, 16), (4096, 4096), (2**17, 2**17 // 15 + 1)])
def test_a_small_launch_is_spread_over_the_gpu(tiles, programs, monkeypatch):
    weights = torch.empty(tiles, 256, dtype=torch.bfloat16)
    work = work_for(weights, weights, Shard.whole((tiles, 256)))
    monkeypatch.setattr(launch, "gpu_of", lambda device: kernels.Gpu("cuda", warp_size=32, multiprocessors=132))
    monkeypatch.setattr(launch, "rehearse", mock.Mock())
    with mock.patch.object(kernels.Kernel, "run") as run:
        stepped(TritonBackend(), work)
    assert run.call_args[0][0] == programs


@triton.jit
def divide_all(numerators, denominators, results):
    places = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(results + places, floats.quotient(tl.load(numerators + places), tl.load(denominators + places)))


@pytest.mark.parametrize(("numerator", "least", "greatest"), [(254 << 23, 254, 254 << 20), (2**23 - 1, 8, 2**23)])
def test_the_quick_quotient_is_exact_for_a_grids_numbers(numerator, least, greatest, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr("support.emulator.RECORD.inexact", True)
    small = torch.arange(least, least + 2**16)
    edges = numerator // torch.arange(1, 2**16 + 1)  # where the quotient changes
    denominators = torch.cat([small, edges, edges + 1]).clamp(least, greatest).int().to(DEVICE)
    results = torch.empty_like(denominators)
    divide_all[(len(results) // 1024,)](torch.full_like(results, numerator), denominators, results)
    assert torch.equal(results.cpu(), numerator // denominators.cpu().long())


def test_an_rms_that_stays_on_the_device_and_clipping():
    runs = [
        leanadam.AdamWScale(
            params_on(DEVICE, torch.float32, [*SHAPES, (300, 500)]), lr=0.1, max_grad_norm=0.1, backend=name
        )
        for name in ("triton", "torch")
    ]
    params_of(runs[0])[3].data.zero_(), params_of(runs[1])[3].data.zero_()
    torch.testing.assert_close(*(params_of(train_late(each, 2)) for each in runs), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("finite_only", [False, True])
def test_sums_of_squares(finite_only):
    tensors = [randn(size, 0).to(DEVICE, dtype) for size, dtype in ((2**17 + 8, torch.bfloat16), (7, torch.float32))]
    tensors += [
        tensors[0][1:].half(),
        tensors[0][3:],
        tensors[0][3:-5],
        tensors[1][:0],
        torch.tensor([1, torch.inf, torch.nan], device=DEVICE),
    ]
    expected = TorchBackend().sum_squares([each.cpu() for each in tensors], finite_only)
    torch.testing.assert_close(
        TritonBackend().sum_squares(tensors, finite_only).cpu().double(), expected, rtol=1e-5, atol=0, equal_nan=True
    )


def test_pages_are_the_torch_backends_bytes():
    """Groups of every width, chunks that don't compress, chunks of one symbol, and a short page after a whole one."""
    generator, size = torch.Generator().manual_seed(0), PAGE + 700
    spreads = torch.randint(9, (size // 16 + 1,), generator=generator).repeat_interleave(16)[:size]
    spreads[:4096], spreads[4096:8192] = 0, 8
    exponents = torch.randint(-120, 120, (size,), generator=generator) >> spreads
    grad = randn(size, 0).sign() * torch.exp2(exponents)
    works = [
        work_for(grad.bfloat16() * 0, grad.bfloat16(), Shard.whole((size,)), "lossless_bf16", each)
        for each in (DEVICE, torch.device("cpu"))
    ]
    assert_same(contents(stepped(TritonBackend(), works[0]))[1:], contents(stepped(TorchBackend(), works[1]))[1:])


def test_lossless_state_is_unchanged_if_there_is_no_room_for_its_new_pages(monkeypatch):
    work = work_for(
        randn((9, 600), 0).bfloat16(), randn((9, 600), 1).bfloat16(), Shard.whole((9, 600)), "lossless_bf16"
    )
    before = contents(stepped(TritonBackend(), work))
    monkeypatch.setattr(
        "leanadam.backends.triton.formats.lossless.launch.new_pages", mock.Mock(side_effect=torch.OutOfMemoryError)
    )
    with pytest.raises(torch.OutOfMemoryError):
        TritonBackend().prepare(RULES["adam"], [work])([work], scalars_of(2))
    assert_same(contents(work), before)


def test_many_tensors_take_one_launch_and_no_schedule_or_shape_takes_another_kernel():
    used = []
    for shapes, lr in (([(64, 64)] * 1100, 0.1), ([(3, 2048), (65, 72)], 0.2)):
        optimizer = leanadam.AdamW8bit(params_on(DEVICE, shapes=shapes), lr=lr, betas=(lr, lr), backend="triton")
        optimizer.memory()  # which rehearses
        for param in params_of(optimizer):
            param.data.zero_()
            param.grad = torch.ones_like(param)
        with watching_launches() as run:
            optimizer.step()
        run.assert_called_once()
        used.append(run.call_args[0][0])
        assert torch.cat([param.flatten() for param in params_of(optimizer)]).add(lr).abs().max() < lr / 50
    assert used[0] is used[1]


@pytest.mark.parametrize("state", ["int8", "lossless_bf16"])
def test_parameters_that_share_memory_step_in_turn(state):
    def run(device, backend):
        shared = randn((160, 64), 0).bfloat16().to(device)
        params = [shared.requires_grad_(), shared.detach()[32:].requires_grad_()]
        return train_late(leanadam.Adam(params, lr=1, weight_decay=1, state=state, backend=backend), 1)

    assert_agree(run(DEVICE, "triton"), run("cpu", "torch"), slack=10)


@pytest.mark.parametrize("fault", ["missing", "fails to compile"])
def test_auto_falls_back_with_one_warning_and_a_forced_backend_raises(fault, monkeypatch):
    monkeypatch.setitem(backends._KERNEL_FOR, DEVICE.type, "triton")
    monkeypatch.setattr(TritonBackend, "is_emulated", False)
    backends._warn_once.cache_clear()
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "leanadam.backends.triton", None)
    else:
        monkeypatch.setattr(launch, "rehearse", mock.Mock(side_effect=RuntimeError("Failed to find C compiler")))
    with pytest.warns(RuntimeWarning) as caught:
        ours = train_late(leanadam.AdamW8bit(params_on(DEVICE)), 2)
    assert ["triton kernel is not available" in str(each.message) for each in caught] == [True]
    assert_same(snapshot(ours), snapshot(train_late(leanadam.AdamW8bit(params_on(DEVICE), backend="torch"), 2)))

    params = params_on(DEVICE)
    with pytest.raises(RuntimeError, match="triton kernel is not available"):
        train_late(leanadam.AdamW8bit(params, backend="triton"), 1)
    assert_same(params, params_on(DEVICE))


@needs_gpu
@pytest.mark.parametrize("factory", [leanadam.AdamW8bit, leanadam.AdamWScale])
def test_a_step_never_waits_and_runs_on_the_current_stream(factory):
    expected = snapshot(train_late(factory(params_on(DEVICE)), 2))
    optimizer, stream = train_late(factory(params_on(DEVICE)), 1), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())

    def forbid_waiting(*_):
        grads = [param.grad.clone() for param in params_of(optimizer)]
        for param in params_of(optimizer):
            param.grad.fill_(torch.nan)
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)  # so that a kernel on another stream would come before its gradients
        torch._foreach_copy_([param.grad for param in params_of(optimizer)], grads)
        torch.cuda.set_sync_debug_mode("error")

    with torch.cuda.stream(stream):
        try:
            train_late(optimizer, 1, first=1, before_step=forbid_waiting)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_same(snapshot(optimizer), expected)


@needs_gpu
def test_an_element_past_two_to_the_31_on_the_last_device():
    param = torch.zeros(2**31 + 300, dtype=torch.bfloat16, device=torch.cuda.device_count() - 1, requires_grad=True)
    param.grad = torch.zeros_like(param)
    param.grad[2**31 + 4] = 1
    leanadam.AdamW8bit([param], lr=0.5, max_grad_norm=2).step()
    assert param[2**31 + 4].item() == pytest.approx(-0.5, rel=0.01)
    assert sum(part.count_nonzero() for part in param.detach().split(2**26)) == 1
