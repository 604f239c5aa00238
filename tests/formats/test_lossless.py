import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leanadam
from leanadam.formats.lossless import codec
from leanadam.formats.lossless.pages import PAGE
from support.cases import BACKENDS, build
from support.documented_decoder import unpack_page
from support.training import assert_same, give_gradients, make_params, params_of, snapshot, train

SPECIAL = [0, -(2**31), 1, 0x007FFFFF, 0x7F800000, -0x00800000, 0x7FC00000, 0x7F800001, 0x7FFFFFFF, -1, 0x3F800000]


@st.composite
def patterns(draw, size):
    """Runs of close values at every distance from one another, special values, and random bits."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    spreads = torch.randint(draw(st.integers(1, 33)), (size // 16 + 1,), generator=generator).repeat_interleave(16)[
        :size
    ]
    noise = torch.randint(2**32, (size,), generator=generator) >> (32 - spreads)
    bits = (draw(st.integers(0, 2**32)) + noise).int()
    count = draw(st.integers(0, 40))
    places = torch.randint(size, (count,), generator=generator)
    bits[places] = torch.tensor(SPECIAL, dtype=torch.int32)[torch.randint(len(SPECIAL), (count,), generator=generator)]
    return bits


def loaded(moments, backend="auto", **options):
    """An optimizer with the given bit patterns as its state."""
    param = torch.nn.Parameter(torch.zeros(1, len(moments[0])))
    optimizer = build(leanadam.AdamW, [param], backend, amsgrad=True, **options)
    entry = dict(
        zip(
            ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
            (each.view(torch.float32)[None] for each in moments),
            strict=True,
        )
    )
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: {"step": 1, **entry}}})
    return optimizer


def moment_bits(optimizer):
    entry = optimizer.torch_state_dict()["state"][0]
    return [entry[name].view(torch.int32).flatten() for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")]


@given(st.integers(1, 1500).flatmap(patterns))
def test_a_page_holds_any_bytes_within_its_bound(bits):
    symbols = (bits >> 24).byte()
    page = codec.pack(symbols)
    assert codec.is_whole(page, len(symbols))
    assert len(page) <= -(-len(symbols) // 256) * 264
    assert codec.unpack(page, len(symbols)).tolist() == unpack_page(page.tolist(), len(symbols)) == symbols.tolist()
    assert not codec.is_whole(page[:-1], len(symbols))


three_moments = st.integers(4096, 5200).flatmap(lambda size: st.tuples(*[patterns(size)] * 3))


@given(three_moments)
def test_every_bit_pattern_survives(moments):
    assert_same(moment_bits(loaded(moments, state="lossless")), moments)


@given(three_moments)
def test_every_bf16_pattern_survives(moments):
    upper = [bits & -0x10000 for bits in moments]
    assert_same(moment_bits(loaded(upper, state="lossless_bf16")), upper)


# The emulator is slow. tests/backends/test_triton.py holds the GPU's lossless kernels to the torch backend.
EVERY_BACKEND = [pytest.param(name, marks=[pytest.mark.full] * (name == "triton")) for name in BACKENDS]


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@given(three_moments, st.sampled_from([("lossless", "fp32"), ("lossless_bf16", "bf16")]))
def test_a_step_from_any_bit_pattern_is_the_uncompressed_one(backend, moments, states):
    compressed, plain = (train(loaded(moments, backend, state=state), 1) for state in states)

    def outcome(optimizer):  # which payload arithmetic gives a NaN is the compiler's choice
        tensors = [*(bits.view(torch.float32) for bits in moment_bits(optimizer)), *params_of(optimizer)]
        return [tensor.masked_fill(tensor.isnan(), torch.nan) for tensor in tensors]

    assert_same(outcome(compressed), outcome(plain))


@pytest.mark.parametrize(
    ("backend", "dtype", "plain_state"),
    [
        *((name, torch.float32, "fp32") for name in BACKENDS),
        *(pytest.param(*each.values, torch.bfloat16, "bf16", marks=each.marks) for each in EVERY_BACKEND),
    ],
)
def test_training_over_several_pages_is_bit_identical(backend, dtype, plain_state, monkeypatch, threads):
    monkeypatch.setattr("leanadam.backends.native._RESIZED_ELEMENTS", 2 * PAGE)
    threads(1 if backend == "torch" else 2)
    shapes, options = [(3, PAGE + 77), (65, 65), (5,)], {"amsgrad": True, "weights": "exact"}
    compressed = train(build(leanadam.AdamWCompressed, make_params(dtype, shapes), backend, **options), 3)
    plain = train(build(leanadam.AdamW, make_params(dtype, shapes), backend, state=plain_state, **options), 3)
    assert_same(params_of(compressed), params_of(plain))
    assert_same(compressed.torch_state_dict(), plain.torch_state_dict())


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_size_starts_small_and_follows_the_values(backend):
    (param,) = params = make_params(shapes=[(256, 256)])
    optimizer, sizes = leanadam.AdamWCompressed(params, betas=(0, 0), backend=backend), []
    for spread in (None, 0, 8, 0):
        give_gradients(params, 0)
        param.grad *= 0 if spread is None else (spread * torch.randn(param.shape)).exp()
        optimizer.step()
        sizes.append(optimizer.memory().state_bytes / param.numel())
    assert sizes[0] < 6.07 < sizes[1] == sizes[3] < sizes[2] - 0.2


@pytest.mark.parametrize(
    "damage",
    [
        lambda page: [page[:-2]],
        lambda page: [page[:3]],
        lambda page: [page | 0xFF],
        lambda page: [page, page],
        lambda page: page,
    ],
    ids=["short", "no headers", "wide", "too many", "no list"],
)
def test_damaged_pages_are_refused_on_load(damage):
    optimizer = train(leanadam.AdamWCompressed(make_params()), 1)
    checkpoint = snapshot(optimizer)
    checkpoint["state"][0]["exp_avg_high"] = damage(checkpoint["state"][0]["exp_avg_high"][0])
    with pytest.raises(ValueError, match="page"):
        optimizer.load_state_dict(checkpoint)
