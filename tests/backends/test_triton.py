"""The Triton kernels against the `torch` backend: on a GPU with LEANADAM_TEST_DEVICE=real, or else emulated."""

import os
import sys
from unittest import mock

import pytest
import torch

import leanadam
from leanadam import backends
from leanadam.formats import FORMATS
from leanadam.formats.lossless import codec as pages
from leanadam.formats.lossless.pages import PAGE
from leanadam.weights import WEIGHT_MODES
from support.on_device import params_on, train_late
from support.training import assert_same, params_of, randn, relative_error, snapshot

if sys.platform != "linux":
    pytest.skip("Triton is made for Linux", allow_module_level=True)

from leanadam.backends.triton import norms, paged_work, work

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


def assert_agree(actual, expected):
    for own, other in zip(params_of(actual)[:-1], params_of(expected), strict=False):
        assert relative_error(own.cpu(), other.cpu()) <= ONE_STEP_BUDGET["weights"]
        for pair in zip(actual.moments(own), expected.moments(other), strict=True):
            assert relative_error(*(each.cpu() for each in pair)) <= ONE_STEP_BUDGET["moments"]


@pytest.mark.parametrize(("index", "state"), list(enumerate([*FORMATS, "int8", "int4"])))
def test_one_step_from_a_cpu_checkpoint_agrees_with_the_torch_backend(index, state):
    dtype, weights = WEIGHTS[index % len(WEIGHTS)]
    options = {"amsgrad": index % 3 == 0, "block_size": {8: 96, 9: 2048}.get(index), "weights": weights, "seed": 2**62}
    factory = [leanadam.AdamW, leanadam.Adam][index % 2]
    on_cpu = train_late(
        factory(params_on("cpu", dtype, SHAPES), state=state, backend="torch", weight_decay=0.1, **options), 2
    )
    ours = train_late(copy_of(on_cpu, backend="triton"), 1, first=2)
    assert ours.memory().tensors[0].backend.startswith("triton")
    assert_agree(ours, train_late(on_cpu, 1, first=2))
    assert_agree(copy_of(ours, "cpu", backend="torch"), on_cpu)


def test_a_shard_of_columns_draws_the_wholes_random_bits():
    whole, part = (
        leanadam.AdamW8bit(params_on(DEVICE, shapes=[(16, 512)]), backend=name) for name in ("torch", "triton")
    )
    for optimizer in (whole, part):
        train_late(optimizer, 1, before_step=lambda each, _: each.param_groups[0].update(lr=0.0))
        (entry,) = optimizer.state.values()
        entry.stored = entry.stored._replace(first=2**33 + 512, row_gap=1024)
        optimizer.param_groups[0]["lr"] = 0.01
    assert relative_error(*(params_of(train_late(each, 1))[0] for each in (part, whole))) <= ONE_STEP_BUDGET["weights"]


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
    expected = backends.reference.TorchBackend().sum_squares([each.cpu() for each in tensors], finite_only)
    torch.testing.assert_close(
        norms.sum_squares(tensors, finite_only).cpu().double(), expected, rtol=1e-5, atol=0, equal_nan=True
    )


def test_pages_are_the_torch_backends_bytes():
    generator = torch.Generator().manual_seed(0)
    spreads = torch.randint(9, (PAGE // 16,), generator=generator).repeat_interleave(16)
    mixed = (200 + (torch.randint(256, (PAGE,), generator=generator) >> spreads)).byte()
    symbols = [mixed, mixed[:1], mixed[:700], torch.randint(256, (300,), generator=generator).byte(), mixed[:512] * 0]
    packed = paged_work.pack([each.to(DEVICE) for each in symbols])
    assert_same([page.cpu() for page in packed], [pages.pack(each) for each in symbols])
    unpacked = [torch.empty_like(each, device=DEVICE) for each in symbols]
    paged_work.unpack(packed, unpacked)
    assert_same([each.cpu() for each in unpacked], symbols)


def test_many_tensors_take_one_launch_and_no_schedule_or_shape_takes_another_kernel():
    kernels = []
    for shapes, lr in (([(64, 64)] * 5, 0.1), ([(3, 2048), (65, 72)], 0.2)):
        optimizer = leanadam.AdamW8bit(params_on(DEVICE, shapes=shapes), lr=lr, betas=(lr, lr), backend="triton")
        optimizer.memory()  # which rehearses
        with mock.patch.object(work, "launch", wraps=work.launch) as launch:
            train_late(optimizer, 1)
        launch.assert_called_once()
        kernels.append(launch.call_args[0][0])
    assert kernels[0] is kernels[1]


def test_parameters_that_share_memory_step_in_turn():
    shared = torch.ones(96, 64, device=DEVICE)
    optimizer = leanadam.AdamW([shared.requires_grad_(), shared.detach()[32:].requires_grad_()], backend="triton")
    optimizer.memory()
    with mock.patch.object(work, "launch", wraps=work.launch) as launch:
        train_late(optimizer, 1)
    assert [len(call[0][1]) for call in launch.call_args_list] == [1, 1]


@pytest.mark.parametrize("fault", ["missing", "fails to compile"])
def test_auto_falls_back_with_one_warning_and_a_forced_backend_raises(fault, monkeypatch):
    monkeypatch.setitem(backends._KERNEL_FOR, DEVICE.type, "triton")
    monkeypatch.setattr(backends.triton.TritonBackend, "interpreted", False)
    backends._warn_once.cache_clear()
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "leanadam.backends.triton", None)
    else:
        monkeypatch.setattr(work, "rehearse", mock.Mock(side_effect=RuntimeError("Failed to find C compiler")))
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
