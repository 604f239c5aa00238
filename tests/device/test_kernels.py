"""The compiled Triton kernels among the streams of the placements and gradient modes."""

import pytest
import torch

import leanadam
from support.on_device import MIB, give_gradients_late, params_on, train_late
from support.training import assert_same, params_of, snapshot

SHAPES = ((600, 304), (33,), (300, 301), (900, 256), (0, 5))


def build(gpu, state="int8", **options):
    return leanadam.AdamW(params_on(gpu, shapes=SHAPES), state=state, weights="stochastic", **options)


def finished(optimizer):
    assert {each.backend for each in optimizer.memory().tensors if each.state_bytes} == {"triton"}
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), snapshot(optimizer))


def train_through_backward(optimizer, steps):
    params = params_of(optimizer)
    for step in range(steps):
        give_gradients_late(params, step)
        grads = [param.grad for param in params]
        optimizer.zero_grad()
        torch.autograd.backward(params, grads)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("state", ["fp32", "int8", "lossless_bf16"])
def test_swapping_changes_no_bit(gpu, state):
    resident = train_late(build(gpu, state, max_grad_norm=0.5), 3)
    swapped = train_late(build(gpu, state, max_grad_norm=0.5, placement="swap", buffer_bytes=MIB), 3)
    assert_same(finished(swapped), finished(resident))


@pytest.mark.parametrize("placement", ["device", "swap"])
@pytest.mark.parametrize("gradients", ["offload", "release"])
def test_a_gradient_mode_changes_no_bit(gpu, placement, gradients):
    budget = {} if (placement, gradients) == ("device", "release") else {"buffer_bytes": MIB}
    taken = train_through_backward(build(gpu, placement=placement, gradients=gradients, **budget), 3)
    assert_same(finished(taken)["weights"], finished(train_through_backward(build(gpu), 3))["weights"])


def test_a_step_runs_on_the_current_stream(gpu):
    module, optimizer = torch.get_device_module(gpu), build(gpu)
    module.synchronize()
    with module.stream(module.Stream(gpu)):
        actual = finished(train_late(optimizer, 2))
    assert_same(actual, finished(train_late(build(gpu), 2)))
