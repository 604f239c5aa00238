"""A step whose norm, rates and counts stay on the GPU: eager, and replayed from a CUDA graph."""

import copy
from unittest import mock

import pytest
import torch

import leanadam
from support.on_device import MIB, give_gradients_late, params_on
from support.training import assert_same, gradient, params_of, snapshot
from support.waits import SIMULATED, counting_waits

if SIMULATED:
    from support.simulated.graphs import CaptureError, Graph

pytestmark = pytest.mark.filterwarnings("ignore:leanadam skipped a step")

SHAPES = ((40, 304), (33,), (20, 301), (0, 5))
RATES = (0.01, 0.003, 0.02, 0.0, 0.007)
SKIPPED = 2


def captured(function, has_pool=False):
    graph = Graph(has_pool) if SIMULATED else torch.cuda.CUDAGraph()
    with graph.capture() if SIMULATED else torch.cuda.graph(graph):
        function()
    return graph


def build(gpu, factory=leanadam.AdamW8bit, lr=None, **options):
    """With two groups, of which the first has a tensor as its rate."""
    first, *others = params_on(gpu, shapes=SHAPES)
    lr = torch.tensor(0.0, dtype=torch.float64).to(gpu) if lr is None else lr
    return factory([{"params": [first], "lr": lr}, {"params": others, "betas": (0.8, 0.99)}], **options)


def muon(groups, **options):
    return leanadam.Muon8bit([groups[0], groups[1] | {"rule": "adam"}], adjust_lr_fn="match_rms_adamw", **options)


def prepare(optimizer, step):
    """Writes the step's rate and gradients, in place where they exist."""
    optimizer.param_groups[0]["lr"].fill_(RATES[step])
    for index, param in enumerate(params_of(optimizer)):
        grad = gradient(param.shape, index, step).to(param.dtype)
        if step == SKIPPED and index == 1:
            grad[3] = torch.inf
        param.grad = (torch.empty_like(param) if param.grad is None else param.grad).copy_(grad)


def train(optimizer, steps, step=None):
    for number in steps:
        prepare(optimizer, number)
        (step or optimizer.step)()
    return optimizer


def finished(optimizer):
    taken = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), snapshot(optimizer))
    return taken["weights"], taken["state"]


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (leanadam.AdamW8bit, {}),
        (leanadam.Adam8bit, {"weight_decay": 0.1, "maximize": True, "bias_correction": False}),
        (leanadam.AdamWScale, {"state": "int8", "weight_decay": 0.1}),
        (leanadam.AdamWFactored, {"weight_decay": 0.1, "maximize": True}),
        (leanadam.Lion8bit, {"weight_decay": 0.1, "maximize": True}),
        (muon, {"maximize": True, "weights": "stochastic"}),
    ],
)
def test_the_device_works_out_the_step_that_the_host_would(gpu, factory, options):
    on_device = train(build(gpu, factory, max_grad_norm=0.5, **options), range(5))
    on_host = train(build(gpu, factory, max_grad_norm=0.5, placement="swap", buffer_bytes=MIB, **options), range(5))
    assert_same(finished(on_device), finished(on_host))
    assert [entry["step"].item() for entry in on_device.state.values()] == [4] * 4
    assert on_device.grad_norm == on_host.grad_norm > 0.5


def test_the_corrections_are_the_hosts_late_in_a_run(gpu):
    runs = [build(gpu, betas=(0.999, 0.99999), **options) for options in ({}, {"placement": "swap"})]
    for optimizer in runs:
        for number, entry in enumerate(train(optimizer, [0]).state.values()):
            entry["step"].fill_(3001 * 7**number)
        train(optimizer, [1, 4])
    assert_same(*map(finished, runs))
    assert runs[0].state[params_of(runs[0])[0]]["step"] == 3003


@pytest.mark.parametrize("factory", [leanadam.AdamW8bit, leanadam.AdamWScale, muon, leanadam.AdamWFactored])
def test_a_step_with_clipping_and_a_gpu_rate_never_waits(gpu, factory):
    optimizer = train(build(gpu, factory, max_grad_norm=0.5), [0])
    params = params_of(optimizer)
    for step in (1, 2, 3):
        give_gradients_late(params, step)
        if step == 2:
            params[2].grad = None
        with counting_waits() as waits:
            norm = optimizer.clip_grad_norm_(0.25)
            optimizer.step()
            optimizer.zero_grad()
        assert not waits
    with counting_waits() as waits:
        read = optimizer.grad_norm
    assert len(waits) == 1
    expected = (
        torch.cat([gradient(shape, index, 3).bfloat16().flatten() for index, shape in enumerate(SHAPES)])
        .double()
        .norm()
    )
    assert (read, norm.item()) == pytest.approx((expected.item(),) * 2, rel=1e-6)


def test_the_least_of_several_limits_holds(gpu):
    optimizer = build(gpu, max_grad_norm=0.5)
    train(optimizer, [0, 1], lambda: (optimizer.clip_grad_norm_(0.1), optimizer.clip_grad_norm_(0.3), optimizer.step()))
    assert_same(finished(optimizer), finished(train(build(gpu, max_grad_norm=0.1), [0, 1])))


def test_lossless_state_waits_once_for_a_launch(gpu):
    optimizer = train(build(gpu, leanadam.AdamW, state="lossless_bf16", max_grad_norm=0.5), range(3))
    prepare(optimizer, 3)
    with counting_waits() as waits:
        optimizer.step()
    assert len(waits) == 1
    plain = train(build(gpu, leanadam.AdamW, state="bf16", max_grad_norm=0.5), range(4))
    assert_same(finished(optimizer)[0], finished(plain)[0])


@pytest.mark.parametrize("fault", ["gradient", "rate"])
def test_a_skipped_step_changes_nothing_and_warns_once(gpu, fault):
    optimizer = train(build(gpu, max_grad_norm=0.5), [0])
    before = finished(optimizer)
    prepare(optimizer, SKIPPED if fault == "gradient" else 1)
    optimizer.param_groups[0]["lr"].fill_(torch.nan if fault == "rate" else 0.1)
    with pytest.warns(RuntimeWarning, match="skipped a step") as caught:  # noqa: PT031
        optimizer.step()
        assert_same(finished(optimizer), before)
        train(optimizer, [3, 4])
    assert len(caught) == 1


@pytest.mark.parametrize(
    "read",
    [
        lambda optimizer, entry: entry["step"],
        lambda optimizer, entry: entry.get("step"),
        lambda optimizer, entry: dict(entry)["step"],
        lambda optimizer, entry: dict(entry.items())["step"],
        lambda optimizer, entry: next(iter(entry.values())),
        lambda optimizer, entry: copy.deepcopy(entry)["step"],
        lambda optimizer, entry: optimizer.state_dict()["state"][0]["step"],
        lambda optimizer, entry: optimizer.torch_state_dict()["state"][0]["step"],
    ],
)
def test_every_reading_of_the_count_leaves_out_a_skipped_step(gpu, read):
    optimizer = train(build(gpu, max_grad_norm=0.5), range(3))
    assert read(optimizer, optimizer.state[params_of(optimizer)[0]]).item() == 2


def test_a_run_goes_on_from_a_checkpoint_that_follows_a_skipped_step(gpu):
    first, second = train(build(gpu, max_grad_norm=0.5), range(3)), build(gpu, max_grad_norm=0.5)
    for own, other in zip(params_of(second), params_of(first), strict=True):
        own.detach().copy_(other.detach())
    second.load_state_dict(snapshot(first))
    assert_same(finished(train(second, [3, 4])), finished(train(first, [3, 4])))


def test_a_first_step_that_is_skipped_creates_no_state(gpu):
    optimizer = train(build(gpu, max_grad_norm=0.5), [SKIPPED])
    assert not any(optimizer.state.values())
    assert_same(finished(train(optimizer, [0])), finished(train(build(gpu, max_grad_norm=0.5), [0])))


def test_a_launch_that_fails_counts_no_step(gpu):
    optimizer = train(build(gpu, max_grad_norm=0.5), [0])
    with (
        mock.patch("leanadam.backends.triton.launch.StepLaunch.point_at", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        train(optimizer, [1])
    assert_same(finished(train(optimizer, [1])), finished(train(build(gpu, max_grad_norm=0.5), [0, 1])))


@pytest.mark.parametrize("factory", [leanadam.AdamW8bit, leanadam.AdamWScale, leanadam.AdamWFactored])
@pytest.mark.parametrize("moves_gradients", [False, True])
def test_replays_equal_eager_steps(gpu, factory, moves_gradients):
    """Through a changing rate and a skipped step, and with an eager step among them."""
    optimizer = train(build(gpu, factory, max_grad_norm=0.5, capturable=True), [0])
    old = [param.grad for param in params_of(optimizer)]
    for param, grad in zip(params_of(optimizer), old, strict=True):
        param.grad = torch.empty_like(grad) if moves_gradients else grad
    graph = captured(optimizer.step, has_pool=factory is leanadam.AdamWFactored)  # for its new factors
    train(optimizer, [1])  # before the graph has ever run
    train(optimizer, [2, 3, 4], graph.replay)
    eager = train(build(gpu, factory, max_grad_norm=0.5), range(5))
    assert_same(finished(optimizer), finished(eager))
    assert optimizer.grad_norm == eager.grad_norm
    assert_same(finished(train(optimizer, [1], graph.replay)), finished(train(eager, [1])))


def test_state_that_a_graph_writes_to_is_not_offloaded(gpu):
    optimizer = train(build(gpu, max_grad_norm=0.5, capturable=True), [0])
    graph = captured(optimizer.step)
    with pytest.raises(RuntimeError, match="captured in a CUDA graph"):
        optimizer.offload_states()
    optimizer.reload_states()
    train(optimizer, [1], graph.replay)
    assert_same(finished(optimizer), finished(train(build(gpu, max_grad_norm=0.5), range(2))))


def test_two_graphs_share_the_counts_and_each_gives_its_norm(gpu):
    optimizer, eager, norms = train(build(gpu, capturable=True), [0]), train(build(gpu), [0]), []
    graphs = [captured(lambda: (norms.append(optimizer.clip_grad_norm_(0.5)), optimizer.step())) for _ in range(2)]
    for step in range(1, 5):
        train(optimizer, [step], graphs[step % 2].replay)
        train(eager, [step], lambda: (eager.clip_grad_norm_(0.5), eager.step()))
        assert norms[step % 2].item() == pytest.approx(eager.grad_norm, rel=1e-6)
    assert_same(finished(optimizer), finished(eager))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"placement": "swap"}, "placement='swap'"),
        ({"gradients": "offload"}, "gradients='offload'"),
        ({"state": "lossless_bf16"}, "state='lossless_bf16'"),
        ({"backend": "torch"}, "the 'torch' backend"),
        ({"factory": muon}, "the 'muon' rule"),
    ],
)
def test_what_can_never_be_captured_is_refused_at_the_first_step(gpu, options, named):
    optimizer = build(gpu, capturable=True, **{"factory": leanadam.AdamW} | options)
    with pytest.raises(RuntimeError, match=f"can't capture .*{named}"):  # noqa: PT012
        torch.autograd.backward(params_of(optimizer), [torch.ones_like(param) for param in params_of(optimizer)])
        optimizer.step()
    assert_same([param.cpu() for param in params_of(optimizer)], params_on("cpu", shapes=SHAPES))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda optimizer: optimizer.state.clear(), "must first allocate"),
        (lambda optimizer: optimizer.param_groups[1].update(state="int4"), "must first allocate"),
        (lambda optimizer: optimizer.param_groups[1].update(lr=torch.tensor(0.1)), "tensor on the CPU"),
        (lambda optimizer: optimizer.param_groups[1].update(betas=(torch.tensor(0.1), 0.9)), "tensor as betas"),
        (lambda optimizer: setattr(p := params_of(optimizer)[0], "grad", p.grad.T.contiguous().T), "not contiguous"),
    ],
)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_this_capture_would_get_wrong_is_refused(gpu, change, named):
    optimizer = train(build(gpu, capturable=True), [0])
    change(optimizer)
    with pytest.raises(RuntimeError, match=named):
        captured(optimizer.step)


def test_the_simulated_graph_fails_on_a_host_read_and_on_a_temporary_buffer(device, simulator):
    values = torch.ones(3).to(device)
    with pytest.raises(CaptureError, match="host waits"):
        captured(values[0].item)
    with pytest.raises(CaptureError, match="isn't pinned"):
        captured(values.tolist)
    for temporary in (lambda: values.add_(values * 2), lambda: values.copy_(torch.ones(3).pin_memory(), True)):
        with pytest.raises(CaptureError, match="temporary"):
            captured(temporary).replay()
    graph = captured(lambda: values.add_(1))
    assert values.tolist() == [1] * 3
    graph.replay(), graph.replay()
    assert values.tolist() == [3] * 3
