"""Under `gradients="offload"`, code that works on ordinary gradients gives the same result."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import leanadam
from support.gradient_loops import LOOPS, Run, outcome
from support.training import assert_same, snapshot

OPTIONS = {"lr": 0.01, "eps": 0.1}  # so large an eps that the gradients' scale shows in the weights
offloading = functools.partial(leanadam.AdamW, gradients="offload", **OPTIONS)


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph", "ignore:grad and param do not obey")
def test_a_loop_gives_torchs_result(name):
    expected = outcome(name, functools.partial(torch.optim.AdamW, **OPTIONS))
    torch.testing.assert_close(outcome(name, offloading), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["clip_by_norm_2", "mask", "write_by_index", "norms_of_parts", "exchange_data"])
def test_a_gradient_has_its_parameters_strides(name):
    def transposed(factory, params):
        for param in params[::2]:
            param.data = param.data.t().contiguous().t()
        return factory(params)

    run = Run(functools.partial(transposed, offloading))
    run.backward()
    assert run.grads[0].stride() == run.params[0].stride() == (1, 12)
    factories = offloading, functools.partial(torch.optim.AdamW, **OPTIONS)
    outcomes = (outcome(name, functools.partial(transposed, factory)) for factory in factories)
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)


def test_a_loop_that_never_calls_zero_grad_starts_each_step_afresh():
    careless, careful = Run(offloading), Run(offloading)
    for run in (careless, careful):
        for iteration in range(3):
            run.backward(whole=iteration != 1)
            run.backward(whole=iteration != 1)
            clip_grad_norm_(run.params, 0.5)
            run.step() if run is careful else run.optimizer.step()
        run.optimizer.step()
    assert_same(snapshot(careless.optimizer), snapshot(careful.optimizer))


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_torchs_clipping_by_a_non_finite_norm_skips_the_step(value):
    run = Run(offloading)
    run.backward()
    run.grads[0][0, 0] = value
    clip_grad_norm_(run.params, 0.5)
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        run.step()
    assert_same(run.params, Run(offloading).params)


def test_scaling_by_a_tensor_leaves_trouble_local():
    run = Run(offloading)
    run.backward()
    run.grads[0][0, 0] = torch.nan
    torch._foreach_mul_(run.grads, torch.tensor(0.5))
    run.step()
    assert [int(param.isnan().sum()) for param in run.params] == [1, 0, 0]


def test_the_optimizers_own_clipping_sees_what_the_program_did():
    outcomes = []
    for gradients in ("keep", "offload"):
        run = Run(functools.partial(offloading, gradients=gradients))
        run.backward()
        run.grads[0].mul_(9)
        first = run.optimizer.clip_grad_norm_(0.5)
        run.grads[2].div_(9)
        run.step()
        outcomes.append([first, run.optimizer.grad_norm, run.params])
    torch.testing.assert_close(*outcomes, rtol=1e-5, atol=1e-7)


def test_the_sums_are_used_again_unless_a_program_holds_their_gradients():
    run, sizes = Run(offloading), []
    for holds in (False, True, True, True, False, False):
        run.backward()
        run.kept = run.grads if holds else None
        run.step()
        sizes.append(run.optimizer.memory().gradient_bytes)
    assert [size / sizes[0] for size in sizes] == [1, 1, 2, 2, 2, 1]


def test_another_optimizer_can_step_on_offloaded_gradients():
    expected, run = Run(torch.optim.SGD), Run(offloading)
    run.kept, run.optimizer = run.optimizer, torch.optim.SGD(run.params)
    for each in (expected, run):
        for _ in range(2):
            each.backward()
            each.step()
    assert_same(run.params, expected.params)


def test_two_optimizers_can_step_on_the_same_gradients():
    runs = [Run(make) for make in (functools.partial(torch.optim.AdamW, **OPTIONS), offloading)]
    seconds = torch.optim.AdamW(runs[0].params[1:], **OPTIONS), offloading(runs[1].params[1:])
    for run, second in zip(runs, seconds, strict=True):
        for _ in range(3):
            run.backward()
            clip_grad_norm_(run.params, 0.5)
            second.step()
            run.step()
    torch.testing.assert_close(runs[1].params, runs[0].params)


def test_a_model_can_be_shared_after_a_step_but_not_before():
    run = Run(offloading)
    run.backward()
    with pytest.raises(RuntimeError, match="no memory to share"):
        run.model.share_memory()
    run.optimizer.step()
    assert all(param.is_shared() for param in run.model.share_memory().parameters())


def test_gradients_outlive_their_optimizer():
    expected, run = Run(torch.optim.SGD), Run(offloading)
    for each in (expected, run):
        each.backward()
        del each.optimizer
        each.backward()
    assert_same([grad.clone() for grad in run.grads], expected.grads)


def test_a_gradient_has_its_parameters_dtype_and_no_address():
    param = nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))
    optimizer = offloading([param])
    param.sum().backward()
    assert (param.grad.dtype, param.grad.norm().dtype, optimizer.clip_grad_norm_(9)) == (param.dtype, param.dtype, 2)
    with pytest.raises(RuntimeError, match="no address"):
        param.grad.data_ptr()
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.from_dlpack(param.grad)
