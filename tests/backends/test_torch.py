"""The `torch` backend's count of operations on an accelerator, for which the meta device stands."""

import types

import pytest
import torch

import leanadam
from benchmarks.operations import count_a_step
from leanadam.backends import Backends
from leanadam.backends.triton import TritonBackend
from support.training import assert_same, make_params, params_of, snapshot, train


@pytest.mark.parametrize("factory", [leanadam.AdamW8bit, leanadam.Lion8bit])
def test_a_clipped_step_of_100m_int8_elements_takes_at_most_3000_operations(factory):
    assert 1000 < count_a_step(factory, [(24415, 4096)], max_grad_norm=1).operations <= 3000


def test_small_tensors_share_their_operations():
    few, many = (count_a_step(leanadam.AdamW8bit, [(16, 512), (512, 16), (77,)] * count) for count in (2, 12))
    assert (many.operations - few.operations) / 30 <= 18
    assert (many.operations - many.views - few.operations + few.views) / 30 <= 8


@pytest.mark.parametrize("state", ["int8", "bf16"])
def test_tensors_that_step_together_get_the_bits_that_they_get_alone(state):
    def run(together):
        params = make_params(torch.bfloat16, [(20, 256), (9, 512), (16, 300), (15, 300), (33,), (70,), (33,)])
        groups = [{"params": params[:-1]}, {"params": params[-1:], "lr": 0.1}]
        optimizer = leanadam.AdamW(groups, state=state, backend="torch")
        for step in range(3):
            grads = [torch.randn_like(param) for param in params]
            grads[step] = None  # so that their step counts differ
            for turn in [range(7)] if together else [[number] for number in range(7)]:
                for number, param in enumerate(params):
                    param.grad = grads[number] if number in turn else None
                optimizer.step()
        return snapshot(optimizer)

    assert_same(*((torch.manual_seed(0), run(together))[1] for together in (True, False)))


def test_parameters_that_share_memory_are_not_stepped_together():
    results = []
    for backend in ("torch", "native"):
        (shared,) = (param.detach() for param in make_params(shapes=[(40, 256)]))
        params = [torch.nn.Parameter(shared), torch.nn.Parameter(shared[10:])]
        results.append(params_of(train(leanadam.AdamW(params, lr=0.1, backend=backend), 2)))
    assert_same(*results)


def test_the_planner_and_the_report_declare_the_same_scratch(monkeypatch):
    monkeypatch.setattr(torch.nn.Parameter, "is_meta", False, raising=False)
    monkeypatch.setattr("leanadam.backends.check_step", lambda *_: None)
    for width, is_capped in ((1024, False), (8192, True)):
        model = torch.nn.Linear(width, width, device="meta")
        row = next(
            each for each in leanadam.plan(model, "80GB", "64GB").configurations if each.options == {"state": "int8"}
        )
        assert row.scratch_bytes == leanadam.AdamW8bit(model.parameters()).memory().scratch_bytes > 50e6
        assert (row.scratch_bytes == 2**30) == is_capped


@pytest.mark.parametrize("has_fp64", [True, False])
def test_an_xpu_gets_triton_instead_and_keeps_fp64_scalars_only_if_it_can(monkeypatch, has_fp64):
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: types.SimpleNamespace(has_fp64=has_fp64))
    monkeypatch.setattr(TritonBackend, "is_emulated", False)
    monkeypatch.setattr(TritonBackend, "rehearse_sums", lambda *_: None)
    backend = Backends("auto", None).for_sums(torch.device("xpu"), torch.bfloat16)
    assert (backend.name, backend.takes_device_scalars) == ("triton", has_fp64)
