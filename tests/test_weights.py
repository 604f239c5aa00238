import pytest
import torch

import leanadam
from support.cases import BACKENDS, build
from support.training import assert_same, give_gradients, make_params, params_of, relative_error, snapshot, train

KEEPING_MODES = ["kahan", "residual", "exact"]


def master(optimizer, param):
    """The weights with their extra bits, as docs/formats.md gives them."""
    entry = optimizer.state[param]
    if "compensation" in entry:
        return param.float() + entry["compensation"].float()
    rest = (
        entry["residual"].view(torch.int8).int() << 8
        if "residual" in entry
        else entry["remainder"].view(torch.int16)[..., 0]
    )
    return (param.detach().float().view(torch.int32) + rest).view(torch.float32)


def beside_fp32(backend, dtype, weights, factory=leanadam.AdamW, steps=40):
    narrow = make_params(dtype)
    wide = [torch.nn.Parameter(param.detach().float()) for param in narrow]
    optimizers = [
        build(factory, params, backend, lr=1e-4, weight_decay=0.1, weights=weights) for params in (narrow, wide)
    ]
    for step in range(steps):
        give_gradients(narrow, step)
        for param, other in zip(narrow, wide, strict=True):
            other.grad = param.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    return optimizers[0], narrow, wide


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("factory", [leanadam.AdamW, leanadam.Adam])
def test_exact_weights_track_fp32_bit_for_bit(backend, factory):
    optimizer, narrow, wide = beside_fp32(backend, torch.bfloat16, "exact", factory)
    for param, other in zip(narrow, wide, strict=True):
        assert_same(master(optimizer, param), other)
        ties = other.detach().view(torch.int32) & 0xFFFF == 0x8000
        assert_same(param[~ties], other.bfloat16()[~ties])
        assert (param[ties].abs() > other[ties].abs()).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "weights"), [(torch.bfloat16, "kahan"), (torch.bfloat16, "residual"), (torch.float16, "kahan")]
)
def test_the_other_keeping_modes_track_fp32_to_sixteen_bits(backend, dtype, weights):
    optimizer, narrow, wide = beside_fp32(backend, dtype, weights)
    assert relative_error(master(optimizer, narrow[0]), wide[0]) < 2**-16 * 40**0.5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nearest_is_torchs_cast_for_every_value(backend, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    for decay in (0.5, 0.75, 0.999, -1.5):  # ties, subnormals, and overflow
        param = torch.nn.Parameter(every.clone())
        param.grad = torch.zeros_like(param)
        build(leanadam.AdamW, [param], backend, lr=1, weight_decay=1 - decay, weights="nearest").step()
        torch.testing.assert_close(param.detach(), (every.float() * decay).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_keeps_every_value_that_needs_none(backend, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    param = torch.nn.Parameter(every.clone())
    param.grad = torch.zeros_like(param)
    build(leanadam.AdamW, [param], backend, weight_decay=0).step()
    torch.testing.assert_close(param.detach(), every, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("saved", KEEPING_MODES)
@pytest.mark.parametrize("live", KEEPING_MODES)
def test_extra_bits_carry_over_between_modes(saved, live):
    source = train(leanadam.AdamW(make_params(torch.bfloat16), weights=saved), 5)
    params, before = params_of(source), snapshot(source)
    target = leanadam.AdamW(params, weights=live)
    target.load_state_dict(before)
    assert_same(params, before["weights"])
    assert target.memory().tensors[0].weights == live
    assert relative_error(master(target, params[0]), master(source, params[0])) < 2**-16


@pytest.mark.parametrize("saved", ["nearest", *KEEPING_MODES])
def test_auto_adopts_the_saved_mode_and_an_explicit_mode_stays(saved):
    checkpoint = snapshot(train(leanadam.AdamW(make_params(torch.bfloat16), weights=saved), 1))
    checkpoint["param_groups"][0]["weights"] = "auto"  # each entry's own mark is enough
    for asked, expected in (("auto", saved), ("stochastic", "stochastic")):
        optimizer = leanadam.AdamW(make_params(torch.bfloat16), weights=asked)
        optimizer.load_state_dict(checkpoint)
        assert train(optimizer, 1).memory().tensors[0].weights == expected


def test_auto_adopts_the_mode_of_each_checkpoint_in_turn():
    optimizer = leanadam.AdamW(make_params(torch.bfloat16))
    for mode in ("nearest", "exact"):
        optimizer.load_state_dict(snapshot(train(leanadam.AdamW(make_params(torch.bfloat16), weights=mode), 1)))
        assert optimizer.memory().tensors[0].weights == optimizer.param_groups[0]["weights"] == mode
