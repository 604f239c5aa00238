"""Parameters, gradients and comparisons that don't depend on torch's global generator."""

import io
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]

# Rows with a short last block, flat blocks with a ragged end, and a tensor that keeps fp32 state.
SHAPES = ((17, 301), (601, 7), (33,))


def randn(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_params(dtype=torch.float32, shapes=SHAPES):
    return [torch.nn.Parameter((randn(shape, index) * 0.05).to(dtype)) for index, shape in enumerate(shapes)]


def gradient(shape, index, step):
    """Noise around a lasting direction, with a scale that differs from element to element."""
    return (
        (randn(shape, 1000 * step + index + 100) + 0.5 * randn(shape, index + 50)) * randn(shape, index + 70).exp() / 64
    )


def give_gradients(params, step):
    for index, param in enumerate(params):
        param.grad = torch.empty_like(param).copy_(gradient(param.shape, index, step))


def train(optimizer, steps, first=0):
    params = params_of(optimizer)
    for step in range(first, first + steps):
        give_gradients(params, step)
        optimizer.step()
    return optimizer


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def snapshot(optimizer):
    """A copy of the weights and of all state."""
    return through_a_file({"weights": [param.detach() for param in params_of(optimizer)], **optimizer.state_dict()})


def assert_same(actual, expected, path=""):
    """Bit for bit, through any nesting."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        actual_bytes, expected_bytes = (t.detach().flatten().contiguous().view(torch.uint8) for t in (actual, expected))
        assert torch.equal(actual_bytes, expected_bytes), f"{path} differs"
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}/{index}")
    else:
        assert actual == expected, path


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def run_python(*arguments, **environment):
    """Runs a new interpreter that can import the tests' support, and returns what it printed."""
    environment = (
        os.environ
        | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT)]), "OMP_NUM_THREADS": "1"}
        | environment
    )
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
