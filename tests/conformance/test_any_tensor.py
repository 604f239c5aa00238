"""Law 7: any tensor."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight

import leanadam
from leanadam.formats import FORMATS
from support.cases import DTYPES
from support.training import assert_same, give_gradients, make_params, params_of, randn, relative_error, snapshot, train


def test_empty_scalar_and_odd_shapes(case):
    shapes = [(0,), (), (0, 5000), (5000, 0), (1,), (1, 8192), (8192, 1), (65, 65), (2, 3, 5, 7, 21)]
    params, starts = make_params(case.dtype, shapes), make_params(case.dtype, shapes)
    optimizer, has_moved = case.build(params, lr=0.1), [False] * len(params)
    for step in range(3):  # an odd number, or Lion's steps could cancel. A lone element's still can
        train(optimizer, 1, first=step)
        has_moved = [(param != start) | so_far for param, start, so_far in zip(params, starts, has_moved, strict=True)]
    optimizer.load_state_dict(snapshot(optimizer))
    for param, start, moved in zip(params, starts, has_moved, strict=True):
        assert param.isfinite().all()
        assert (moved if param.numel() == 1 else param != start).sum() >= 0.9 * param.numel()
        assert optimizer.moments(param)[-1].shape == param.shape


def test_strides_change_no_bit(case, monkeypatch):
    monkeypatch.setattr("leanadam.placement.updater.TILE", 300)
    shapes = [(70, 90), (8, 16, 6, 6), (50, 100), (40, 130)]
    plain, strided = make_params(case.dtype, shapes), make_params(case.dtype, shapes)
    strided[0].data = strided[0].data.t().contiguous().t()
    strided[1].data = strided[1].data.contiguous(memory_format=torch.channels_last)
    strided[2].data = torch.zeros(50, 300, dtype=case.dtype)[:, ::3].copy_(strided[2].data)
    optimizers = case.build(plain), case.build(strided)
    for step in range(2):
        for optimizer in optimizers:
            give_gradients(params_of(optimizer), step)
        plain[3].grad[:] = plain[3].grad[0].clone()
        strided[3].grad = plain[3].grad[0].expand(40, -1)
        for optimizer in optimizers:
            optimizer.step()
    if case.sums_in_fp32:
        assert max(map(relative_error, strided, plain)) < 1e-4
    else:
        assert_same(*map(snapshot, optimizers))


@given(
    shape=st.lists(st.integers(1, 90), min_size=2, max_size=3),
    state=st.sampled_from(list(FORMATS)),
    dtype=st.sampled_from(DTYPES),
    blocks=st.integers(1, 64),
)
def test_the_kernel_agrees_with_the_torch_backend_on_any_shape(shape, state, dtype, blocks):
    options = {"state": state, "block_size": 32 * blocks}
    runs = [leanadam.AdamW(make_params(dtype, [shape]), backend=name, **options) for name in ("native", "torch")]
    assert_same(*(snapshot(train(run, 2)) for run in runs))


def test_dtypes_mix_in_a_group_and_fp64_keeps_fp64_state():
    params = [make_params(dtype)[0] for dtype in (torch.float64, *DTYPES)]
    reference = train(torch.optim.AdamW(make_params(torch.float64)[:1]), 3)
    optimizer = train(leanadam.AdamW8bit(params, weights="exact"), 3)
    assert [(each.format, each.weights, each.backend.split()[0]) for each in optimizer.memory().tensors] == [
        ("fp64", None, "torch"),
        ("int8", None, "native"),
        ("int8", "exact", "native"),
        ("int8", "kahan", "native"),
    ]
    torch.testing.assert_close(params[0], params_of(reference)[0], rtol=0, atol=1e-15)


@pytest.mark.parametrize("grad_dtype", [torch.float64, *DTYPES])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gradient_may_have_another_dtype(dtype, grad_dtype):
    (own,), (other,) = make_params(dtype, [(64, 80)]), make_params(dtype, [(64, 80)])
    values = (randn(own.shape, 0) * 16).round() / 64  # exact in every dtype
    own.grad, other.grad = values.to(dtype), values.to(dtype)
    other.grad.data = values.to(grad_dtype)
    for param in (own, other):
        leanadam.Adam8bit([param], weight_decay=0.1, max_grad_norm=1).step()
    assert_same(other, own)


@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((63, 65), None),
        ((2**20 - 1,), None),
        ((2**20,), (4096, 2)),
        ((100, 63), (25, 2)),
        ((64, 64), (64, 1, 2)),
        ((20, 300), (20, 2, 2)),
        ((64, 32, 3, 3), (64, 2, 2)),
    ],
)
def test_the_shape_decides_the_blocks(shape, scales):
    (entry,) = train(leanadam.AdamW8bit(make_params(shapes=[shape])), 1).state.values()
    assert entry["exp_avg"].dtype == torch.float32 if scales is None else entry["scales"].shape == scales


@pytest.mark.parametrize("variant", ["lean_adamw", "adamw_8bit", "adamw_scale"])
def test_torchaos_quantised_weights_train(variant):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(64, 64), torch.randn(128, 64)
    targets = inputs @ torch.randn(64, 64) / 16
    layer.weight = torch.nn.Parameter(Int8QuantizedTrainingLinearWeight.from_float(layer.weight.detach()))
    lr = 0.1 if variant == "adamw_scale" else 0.01
    optimizer = leanadam.VARIANTS[variant].config(lr=lr, max_grad_norm=10).build(layer.parameters())
    losses = []
    for _ in range(60):
        losses.append((layer(inputs) - targets).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.05 * losses[0]
    assert layer.weight.int_data.dtype == torch.int8
    assert optimizer.memory().tensors[0].backend == "torch"
    assert all(type(value) in (int, torch.Tensor) for value in optimizer.state_dict()["state"][0].values())


def test_weights_may_lie_at_any_address(case):
    aligned, mapped = (make_params(case.dtype, [(17, 301), (20, 256), (33,)]) for _ in range(2))
    offset = case.dtype.itemsize if case.backend == "triton" else 1  # on a GPU, values lie at multiples of their size
    for param in mapped:  # as in a memory-mapped safetensors file
        memory = bytearray(param.nbytes + offset)
        param.data = torch.frombuffer(memory, dtype=param.dtype, offset=offset).view(param.shape).copy_(param.data)
    assert_same(*(params_of(train(case.build(params), 2)) for params in (mapped, aligned)))


def test_parameters_that_share_memory_step_in_turn(threads):
    threads(3)
    results = []
    for factory in (leanadam.AdamW, torch.optim.AdamW):
        shared = randn((600, 512), 0)
        train(factory([torch.nn.Parameter(shared), torch.nn.Parameter(shared[100:])], lr=0.1, weight_decay=0.5), 2)
        results.append(shared)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_element_past_two_to_the_31_is_updated(request, backend):
    if not request.config.getoption("full"):
        pytest.skip("takes 14 GB: run with --full")
    param = torch.nn.Parameter(torch.zeros(2**31 + 300, dtype=torch.bfloat16))
    param.grad = torch.zeros_like(param)
    param.grad[2**31 + 4] = 1
    leanadam.AdamW8bit([param], lr=0.5, backend=backend).step()
    assert param[2**31 + 4].item() == pytest.approx(-0.5, rel=0.01)
    assert sum(part.count_nonzero() for part in param.detach().split(2**26)) == 1
