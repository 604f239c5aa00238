"""Sums of gradients that are added on the device, and state that is used while its copies are under way."""

import copy

import pytest
import torch

import leanadam
from support.interrupts import assert_each_is_of_one_step, failing_launch
from support.on_device import MIB, params_on
from support.training import assert_same, gradient, params_of, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:leanadam could not pin", "ignore:torch_npu's fused")

SHAPES = [(128, 256), (70, 90), (64, 256)]


def gradients(params, number):
    return [gradient(each.shape, index, number).to(each.dtype).to(each.device) for index, each in enumerate(params)]


def backward(optimizer, number, order=None):
    params = params_of(optimizer)
    grads = gradients(params, number)
    order = order or range(len(params))
    sum((params[index] * grads[index]).sum() for index in order).backward()


def train(optimizer, numbers, order=None):
    for number in numbers:
        backward(optimizer, number, order)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def released(device, placement="swap", **options):
    params = params_on(device, shapes=SHAPES)
    return leanadam.AdamW(params, placement=placement, gradients="release", backend="torch", weights="kahan", **options)


@pytest.mark.parametrize(
    ("dtype", "accumulate_in"),
    [(torch.bfloat16, "fp32"), (torch.float16, "bf16"), (torch.float32, "bf16"), (torch.float32, "fp32")],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_sums_on_the_device_have_the_hosts_bits_and_the_budget_changes_none(device, monkeypatch, dtype, accumulate_in):
    monkeypatch.setattr("leanadam.placement.sums._CHUNK", 2**14)
    results = []
    for where, budget in (("cpu", None), (device, None), (device, MIB)):
        params = params_on(where, dtype, [(300, 301), (70, 90), (0, 5)])
        params[1] = params[1].detach().t().contiguous().t().requires_grad_()
        options = {"accumulate_in": accumulate_in, "buffer_bytes": budget, "max_grad_norm": 1e9}
        optimizer = leanadam.AdamW(params, betas=(0.0, 0.9), gradients="offload", backend="torch", **options)
        for number in range(3):
            backward(optimizer, number)
        optimizer.step()
        results.append(([optimizer.moments(each)[0].cpu() for each in params], optimizer.grad_norm))
    assert_same(results[1][0], results[0][0])
    assert_same(results[2], results[1])
    assert results[1][1] == pytest.approx(results[0][1], rel=1e-5)


def test_gradients_may_come_in_another_order_than_was_fetched_ahead(device):
    runs = [released(device, placement) for placement in ("swap", "device")]
    for optimizer in runs:
        for number, order in enumerate([(0, 1, 2), (0, 1, 2), (2, 1, 0), (1, 0), (2,), (0, 1, 2)]):
            optimizer.prefetch()
            train(optimizer, [number], order)
    assert_same(*map(snapshot, runs))


def test_the_next_parameters_state_is_fetched_ahead_and_only_once(device):
    optimizer, sent = train(released(device), range(2)), []
    before = optimizer.traffic()
    for param in params_of(optimizer):
        param.register_post_accumulate_grad_hook(lambda _: sent.append(optimizer.traffic().to_device_bytes))
    after = train(optimizer, [2]).traffic()
    assert sent[0] == after.to_device_bytes
    assert after.to_device_bytes - before.to_device_bytes == after.to_host_bytes - before.to_host_bytes


USES = {
    "save": lambda optimizer, entry: copy.deepcopy(optimizer.state_dict()["state"]),
    "read": lambda optimizer, entry: entry["exp_avg"].cpu(),
    "copy": lambda optimizer, entry: copy.deepcopy(entry)["exp_avg"].cpu(),
    "edit": lambda optimizer, entry: [each["exp_avg"].mul_(0.5) is None for each in optimizer.state.values()],
}


@pytest.mark.parametrize(("state", "use"), [*(("fp32", use) for use in USES), ("int8", "read")])
def test_state_can_be_used_in_the_middle_of_a_backward_pass(device, state, use):
    """When one parameter's state is on its way home, and the next one's has been fetched ahead."""
    seen = []
    for placement in ("swap", "device"):
        optimizer, found = train(released(device, placement, state=state), range(2)), []

        def hook(param, optimizer=optimizer, found=found):
            found.append(USES[use](optimizer, optimizer.state[param]))

        params_of(optimizer)[2].register_post_accumulate_grad_hook(hook)
        final = snapshot(train(optimizer, [2]))
        seen.append(torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, [found, final]))
    assert_same(*seen)


def test_a_state_dict_that_is_held_is_whole_once_the_backward_pass_has_ended(device):
    runs = [train(released(device, placement), [0]) for placement in ("swap", "device")]
    held = [optimizer.state_dict()["state"][0]["exp_avg"] for optimizer in runs]
    backward(runs[0], 1)
    seen = held[0].clone()
    backward(runs[1], 1)
    assert_same(seen, held[1].cpu())


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("mode", ["release", "offload"])
def test_a_launch_that_fails_among_copies_tears_nothing(device, monkeypatch, mode):
    monkeypatch.setattr("leanadam.rules.adam.exact_sqrt", torch.sqrt)  # so the host rounds as the simulated device does
    options = {"placement": "swap", "gradients": mode, "buffer_bytes": MIB, "backend": "torch"}
    optimizer, stepped = (train(leanadam.AdamW(params_on(device, shapes=SHAPES[:1] * 3), **options), [0]) for _ in "ab")
    before, after = snapshot(optimizer), snapshot(train(stepped, [1]))
    for param, grad in zip(params_of(optimizer), gradients(params_of(optimizer), 1), strict=True):
        param.grad = grad  # an exception in its backward pass would abort the simulated device
    with failing_launch(after=1), pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert 0 < assert_each_is_of_one_step(optimizer, before, after) < 3
