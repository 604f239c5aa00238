"""`AdamWFactored`. The conformance suite holds it to the laws too."""

import itertools

import pytest
import torch

import leanadam
from leanadam import cli
from leanadam.formats import FORMATS
from support.cases import BACKENDS, build
from support.training import assert_same, give_gradients, make_params, params_of, randn, relative_error, snapshot, train
from support.transcription import Transcription

STATES = ("fp32", "bf16", "int8", "int4")
# More rows than a band, an odd width, a stack, a convolution, and one that isn't factored.
SHAPES = ((270, 264), (17, 301), (3, 20, 72), (60, 8, 3, 3), (33,))
MODEL = ((400, 64), (128, 64), (64, 128), (64,), (400, 64))


def formats(optimizer):
    return [each.format for each in optimizer.memory().tensors]


def without_memory(shapes):
    return [torch.zeros(()).expand(shape).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("options", [{}, {"betas": (0.8, 0.5), "maximize": True}, {"bias_correction": False}], ids=str)
def test_fp32_state_follows_the_rule(options):
    params = make_params(shapes=SHAPES)
    optimizer = leanadam.AdamWFactored(params, lr=0.01, weight_decay=0.5, eps=1e-4, state="fp32", **options)
    exact = Transcription(params, optimizer.param_groups[0])
    starts = list(exact.weights)
    for step in range(6):
        exact.step([param.grad for param in params_of(train(optimizer, 1, step))])
    for param, start, expected in zip(params, starts, exact.weights, strict=True):
        assert relative_error(param - start, expected - start) < 1e-5


@pytest.mark.parametrize(("state", "budget"), [("fp32", 1e-5), ("bf16", 0.01), ("int8", 0.02), ("int4", 0.25)])
def test_it_is_adamw_where_the_squares_are_a_product_of_rows_and_columns(state, budget):
    ours, theirs = (torch.nn.Parameter(torch.zeros(2, 40, 130)) for _ in range(2))
    optimizers = leanadam.AdamWFactored([ours], state=state), torch.optim.AdamW([theirs])
    sizes = (2 * randn((2, 40, 1), 0)).exp() * randn((2, 1, 130), 1).exp()
    for step in range(40):
        ours.grad = theirs.grad = (randn(ours.shape, step) + 0.3).sign() * sizes * (1 + step % 3)
        for optimizer in optimizers:
            optimizer.step()
    assert relative_error(ours, theirs) < budget
    assert float(ours.detach().sum() / theirs.detach().sum()) == pytest.approx(1, abs=0.01)
    assert relative_error(optimizers[0].moments(ours)[1], optimizers[1].state[theirs]["exp_avg_sq"]) < 1e-5


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((64, 64), "factored_int4"),
        ((64, 64, 3, 3), "factored_int4"),
        ((8, 64, 128), "factored_int4"),
        ((8, 4096), "int4"),
        ((4096, 8), "int4"),
        ((2**20,), "int4"),
        ((32, 64), "fp32"),
        ((8192,), "fp32"),
    ],
)
def test_only_matrices_that_gain_by_it_are_factored(shape, expected):
    assert formats(leanadam.AdamWFactored(without_memory([shape]))) == [expected]


def test_fp64_parameters_overrides_and_adam_groups_keep_both_moments_whole():
    first, second, third = make_params(shapes=[(64, 64)] * 3)
    double = torch.nn.Parameter(first.detach().double())
    groups = [{"params": [first, double, second]}, {"params": [third], "rule": "adam", "state": "int8"}]
    optimizer = train(leanadam.AdamWFactored(groups, state_overrides={second: "fp8"}), 2)
    assert formats(optimizer) == ["factored_int4", "fp64", "fp8", "int8"]


@pytest.mark.parametrize(
    ("shapes", "whole"),
    [
        (MODEL, [0, 4]),
        (MODEL[:-1], [0]),
        ([(408, 64), *MODEL[1:]], [0, 4]),  # a padded embedding
        ([(900, 64), *MODEL, (128, 64)], [0, 1, 5]),  # two languages
        (MODEL[1:-1], []),  # layers alone
        ([(512, 64)] * 4 + [(64, 64)], []),
        ([(400, 64)] * 2, []),
    ],
)
def test_embeddings_and_the_head_are_told_by_their_shapes(shapes, whole):
    found = formats(leanadam.AdamWFactored(without_memory(shapes)))
    assert [number for number, name in enumerate(found) if name == "int4"] == whole
    assert "int4" not in formats(leanadam.AdamWFactored(without_memory(shapes), factor_embeddings=True))


def test_embeddings_that_stay_whole_take_adamws_steps():
    ours, theirs = (make_params(shapes=MODEL) for _ in range(2))
    train(leanadam.AdamWFactored([{"params": ours[:2]}, {"params": ours[2:]}]), 3)
    train(leanadam.AdamW4bit(theirs), 3)
    assert [torch.equal(*pair) for pair in zip(ours, theirs, strict=True)] == [True, False, False, True, True]


@pytest.mark.parametrize("shape", [(4096, 4096), (1024, 4096), (14336, 4096), (512, 2048), (192, 576), (576, 1536)])
def test_a_llamas_matrix_takes_at_most_057_bytes_a_parameter(shape):
    assert leanadam.AdamWFactored(without_memory([shape])).memory().state_bytes <= 0.57 * shape[0] * shape[1]


def with_wild_gradients(state, dtype, backend, **options):
    params = make_params(dtype, SHAPES)
    params[1].data = params[1].data.t().contiguous().t()
    optimizer = build(leanadam.AdamWFactored, params, backend, state=state, **options)
    for step in range(3):
        give_gradients(params, step)
        for grad in (param.grad for param in params[:4]):
            grad[randn(grad.shape, step) > 3] *= 1e4
            grad[randn(grad.shape, step) < -3.5] = torch.nan if step == 1 else 1e30
            grad[..., 1], grad[2] = 0, 0
        optimizer.step()
    taken = snapshot(optimizer)
    return taken | {"weights": [each.nan_to_num() for each in taken["weights"]]}


@pytest.mark.parametrize(
    ("state", "dtype", "block_size"),
    [
        ("int4", torch.bfloat16, None),
        ("int4", torch.float32, 96),
        ("int8", torch.float16, 2048),
        ("bf16", torch.bfloat16, None),
        ("fp32", torch.float32, None),
    ],
)
@pytest.mark.parametrize(
    "backend", [pytest.param(each, marks=[pytest.mark.full] * (each == "triton")) for each in BACKENDS]
)
def test_backends_threads_and_tiles_change_no_bit(backend, state, dtype, block_size, threads, monkeypatch):
    threads(1)
    expected = with_wild_gradients(state, dtype, "native", block_size=block_size)
    threads(1 if backend == "torch" else 3)
    monkeypatch.setattr("leanadam.backends.reference.TILE", 9000)
    assert_same(with_wild_gradients(state, dtype, backend, block_size=block_size), expected)


@pytest.mark.skipif("triton" not in BACKENDS, reason="it needs Triton")
def test_the_gpu_kernels_give_the_same_bits():
    assert_same(*(with_wild_gradients("int4", torch.bfloat16, backend) for backend in ("triton", "native")))


def test_sums_over_many_bands_are_the_same_at_any_thread_count(threads):
    runs = []
    for count, backend in ((1, "torch"), (1, "native"), (2, "native"), (5, "native")):
        threads(count)
        runs.append(snapshot(train(leanadam.AdamWFactored(make_params(shapes=[(1800, 64)]), backend=backend), 1)))
    assert_same(runs[1:], runs[:1] * 3)


@pytest.mark.parametrize("at", [0, 20])
@pytest.mark.parametrize("wild", [1e3, -1e18, 1e30, torch.inf, torch.nan])
def test_wild_elements_leave_their_rows_and_columns_at_full_speed(wild, at):
    totals = []
    for value in (wild, 1e-3):
        param = torch.nn.Parameter(torch.zeros(64, 512))
        optimizer = leanadam.AdamWFactored([param], lr=1.0, weight_decay=0)
        for step in range(80):
            param.grad = (randn(param.shape, step) + 1) * 1e-3
            if step == at:
                param.grad[3, 5], param.grad[3, 6], param.grad[4, 5] = value, value / 7, value
            optimizer.step()
        totals.append(param.detach())
    ours, clean = totals
    for part in ((3, slice(7, None)), (slice(5, None), 5), (3, slice(7, 64))):
        assert float(ours[part].mean() / clean[part].mean()) == pytest.approx(1, abs=0.03)
    assert (~ours.isfinite()).sum() == (0 if abs(wild) < torch.inf else 3)
    assert ours.nan_to_num(0).abs().max() < 120


@pytest.mark.parametrize("pattern", ["a row", "a column", "one element"])
def test_a_gradient_that_is_all_in_one_place_is_no_outlier(pattern):
    ours, theirs = (torch.nn.Parameter(torch.zeros(32, 256)) for _ in range(2))
    place = {"a row": (3, slice(None)), "a column": (slice(None), 5), "one element": (3, 5)}[pattern]
    ours.grad = theirs.grad = torch.zeros_like(ours)
    ours.grad[place] = 1e3
    for optimizer in (leanadam.AdamWFactored([ours], state="fp32"), torch.optim.AdamW([theirs])):
        for _ in range(5):
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)


def test_no_step_is_longer_than_adams_can_be_when_the_factors_collapse():
    """A leap in one corner raises the total, and so lowers the second moment of the opposite corner."""
    param = torch.nn.Parameter(torch.zeros(32, 256))
    optimizer = leanadam.AdamWFactored([param], lr=1.0, betas=(0.9, 0.95), eps=0, state="fp32")
    for step in range(60):
        param.data, param.grad = torch.zeros_like(param), randn(param.shape, step)
        param.grad[:16, :128] *= 1e6 if step == 50 else 1
        optimizer.step()
        assert param.abs().max() < 1.2 / (1 - 0.9 ** (step + 1))


@pytest.mark.parametrize("pattern", ["scattered", "rows and columns"])
def test_health_names_a_matrix_whose_gradients_are_scattered(pattern):
    dense, masked = make_params(shapes=[(2, 32, 130)] * 2)
    optimizer = leanadam.AdamWFactored([("dense", dense), ("masked", masked)])
    mask = randn(masked.shape, 99) > 0 if pattern == "scattered" else (randn((32, 1), 98) > 0) & (randn(130, 99) > 0)
    for step in range(10):
        assert not optimizer.health().advice
        dense.grad, masked.grad = randn(dense.shape, step), randn(dense.shape, step) * mask
        optimizer.step()
    assert ["of masked fall" in each for each in optimizer.health().advice] == [True] * (pattern == "scattered")


def test_the_new_factors_fit_the_declared_scratch():
    optimizer = train(leanadam.AdamWFactored(make_params(shapes=[(200, 16, 64)] * 3), backend="native"), 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    peak = max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))
    assert peak < optimizer.memory().scratch_bytes < 3 * peak  # it is declared for any backend


@pytest.mark.parametrize("saved", [*FORMATS, "torch"])
def test_it_continues_adamw_and_adamw_continues_it(saved, recwarn):
    params = make_params(shapes=SHAPES)
    source = train(
        torch.optim.AdamW(params, lr=0.02) if saved == "torch" else leanadam.AdamW(params, lr=0.02, state=saved), 4
    )
    whole, factored, back = (
        leanadam.AdamW(params),
        leanadam.AdamWFactored(params, state="fp32"),
        torch.optim.AdamW(params),
    )
    for each in (whole, factored):
        each.load_state_dict(snapshot(source))
    back.load_state_dict(factored.torch_state_dict())
    assert (formats(factored)[0], factored.param_groups[0]["lr"], list(recwarn)) == ("factored_fp32", 0.02, [])
    for param, rows in zip(params[:4], [(270, -1), (17, -1), (3, 20, -1), (60, -1)], strict=True):
        (first, second), (exp_avg, exp_avg_sq) = factored.moments(param), whole.moments(param)
        for dim in (-1, -2):
            assert relative_error(second.view(rows).sum(dim), exp_avg_sq.view(rows).sum(dim)) < 1e-5
        assert torch.equal(first[exp_avg_sq < 15 * second], exp_avg[exp_avg_sq < 15 * second])
        assert_same([back.state[param][key] for key in ("exp_avg", "exp_avg_sq")], [first, second])
    whole.load_state_dict(snapshot(train(factored, 1, first=4)))
    assert_same(whole.moments(params[2]), factored.moments(params[2]))
    assert (whole.state[params[2]]["step"], whole.param_groups[0]["rule"]) == (5, "adam")


def test_an_outlier_in_adamws_state_spoils_no_row_and_takes_no_leap():
    (param,) = make_params(shapes=[(32, 256)])
    param.grad = randn(param.shape, 0)
    param.grad[3, 5], param.grad[20, 9] = 1e9, torch.nan
    source, factored = torch.optim.AdamW([param]), leanadam.AdamWFactored([param])
    source.step()
    factored.load_state_dict(source.state_dict())
    exp_avg, exp_avg_sq = factored.moments(param)
    assert 2e-4 < exp_avg_sq.min() < exp_avg_sq.max() < 3e-3
    assert exp_avg.abs().max() < 1


@pytest.mark.parametrize("live", STATES)
def test_another_format_or_a_spread_checkpoint_keeps_the_factors(live):
    source = train(leanadam.AdamWFactored(make_params(shapes=SHAPES), block_size=96), 3)
    target = leanadam.AdamWFactored(params_of(source), state=live)
    target.load_state_dict(source.state_dict(spread=True))
    for param in params_of(source):
        (first, second), (exp_avg, exp_avg_sq) = target.moments(param), source.moments(param)
        assert torch.equal(second, exp_avg_sq)
        assert relative_error(first, exp_avg) <= {"fp32": 0, "bf16": 5e-3, "int8": 0.02, "int4": 0.2}[live]


def test_moments_can_be_set_and_reset():
    (param,) = make_params(shapes=[(2, 40, 130)])
    optimizer, second = leanadam.AdamWFactored([param], state="int8"), randn((2, 40, 1), 0).exp() * randn(130, 1).exp()
    optimizer.set_moments(param, first := randn(param.shape, 2) * second.sqrt(), second, step=7)
    assert relative_error(optimizer.moments(param)[0], first) < 0.01
    assert relative_error(optimizer.state[param]["exp_avg_sq"], second) < 1e-6
    optimizer.state[param]["exp_avg"].zero_()
    assert not optimizer.moments(param)[0].any()
    optimizer.state[param]["exp_avg_sq"].mul_(4)
    assert relative_error(train(optimizer, 1).moments(param)[1], 4 * second) < 0.01
    with pytest.raises(ValueError, match="a first moment where the second is zero"):
        optimizer.set_moments(param, first, 0 * second)


def test_convert_goes_both_ways_as_loading_does(tmp_path, capsys):
    params = make_params(torch.bfloat16, MODEL)
    torch.save(train(leanadam.AdamW8bit(params, weights="exact"), 3).state_dict(), tmp_path / "0.pt")
    targets = {"factored": leanadam.AdamWFactored(params), "int8": leanadam.AdamW8bit(params)}
    for number, (name, optimizer) in enumerate(targets.items()):
        source, output = tmp_path / f"{number}.pt", tmp_path / f"{number + 1}.pt"
        cli.main(["convert", str(source), "--to", name, "-o", str(output)])
        optimizer.load_state_dict(torch.load(source))
        assert_same(torch.load(output)["state"], optimizer.state_dict()["state"])
        assert torch.load(output)["param_groups"][0].keys() == optimizer.param_groups[0].keys()
    cli.main(["inspect", str(tmp_path / "1.pt")])
    assert "factored_int4 state, exact weights: 2 tensors, 16,384 parameters" in capsys.readouterr().out
    cli.main(["convert", str(tmp_path / "1.pt"), "--to", "torch", "-o", str(tmp_path / "torch.pt")])
    (theirs := torch.optim.AdamW(params)).load_state_dict(torch.load(tmp_path / "torch.pt"))
    assert train(theirs, 1).state[params[1]]["step"] == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amsgrad": True}, "amsgrad=True needs a whole second moment"),
        ({"decoupled_weight_decay": False}, "always decouples"),
        ({"state": "fp8"}, "Choose from: fp32, bf16, int8, int4"),
        ({"betas": (0.99, 0.999)}, "beta1 of at most 0.98"),
    ],
)
def test_what_it_cannot_be_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        leanadam.AdamWFactored(make_params(), **options)


@pytest.mark.parametrize("fault", ["amsgrad", "exp_avg_sq_rows", "exp_avg_steps"])
def test_a_checkpoint_that_it_cannot_continue_changes_nothing(fault):
    optimizer = train(leanadam.AdamWFactored(make_params()), 1)
    before, saved = snapshot(optimizer), snapshot(optimizer)
    if fault == "amsgrad":
        saved = snapshot(train(leanadam.AdamW(make_params(), amsgrad=True), 1))
    else:
        saved["state"][0][fault][3] = -1
    with pytest.raises(ValueError, match=fault):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


def test_the_planner_gives_memorys_bytes():
    with torch.device("meta"):
        model = torch.nn.ParameterList(torch.empty(shape) for shape in MODEL)
    rows = leanadam.plan(model, "24GB", "64GB", optimizer="adamw_factored").configurations
    (row,) = (each for each in rows if each.options == {"state": "int4"})
    counters = 8 * len(MODEL)
    report = leanadam.AdamWFactored(without_memory(MODEL), backend="native").memory()
    assert row.optimizer_device_bytes == report.state_bytes - counters
    adam = leanadam.plan(model, "24GB", "64GB").configurations[0]
    beside_state = [each.device_bytes - each.optimizer_device_bytes for each in (row, adam)]
    assert beside_state[0] - beside_state[1] == report.scratch_bytes > 0
