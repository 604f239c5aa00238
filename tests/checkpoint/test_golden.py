"""Checkpoints of each released format version, which must open whole for good. Add files here, and never rewrite one.

Each case has a checkpoint after two steps, the moments that it decodes to, and the outcome of a third step.
`PYTHONPATH=tests python tests/checkpoint/test_golden.py` writes the file of a new version.
"""

import hashlib
from pathlib import Path

import pytest
import torch

import leanadam
from leanadam.checkpoint.convert import spread
from leanadam.checkpoint.entries import VERSION, marks
from leanadam.formats import FORMATS, FORMATS_BY_ID
from leanadam.weights import WEIGHT_MODES, WEIGHT_MODES_BY_ID
from support.cases import BACKENDS, build
from support.training import assert_same, params_of, snapshot

FOLDER = Path(__file__).with_name("golden")
CASES = {
    f"{path.stem}, {name}": case for path in sorted(FOLDER.glob("*.pt")) for name, case in torch.load(path).items()
}


def values(shape, seed, dtype):
    """From integers alone, so that they are the same on every platform and torch."""
    numbers = (torch.arange(torch.Size(shape).numel()) + 7919 * seed + 1) ** 2 * 2654435761 % 65521
    return ((numbers - 32760) / 2 ** (18 + numbers % 7)).view(shape).to(dtype)


def step(optimizer, number):
    for param in params_of(optimizer):
        param.grad = values(param.shape, number + 1, param.dtype)
    optimizer.step()
    return optimizer


def digest(tensors):
    raw = (bytes(each.detach().flatten().view(torch.uint8).tolist()) for each in tensors)
    return hashlib.sha256(b"".join(raw)).hexdigest()


def moments_of(optimizer):
    return digest(value for entry in optimizer.torch_state_dict()["state"].values() for value in entry.values())


def restored(checkpoint, backend):
    (group,) = checkpoint["param_groups"]
    params = [torch.nn.Parameter(each.clone()) for each in checkpoint["weights"]]
    optimizer = build(leanadam.Adam, params, backend, state=group["state"], block_size=group["block_size"])
    optimizer.load_state_dict(checkpoint)
    return optimizer


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_it_opens_whole_and_goes_on_to_the_same_bits(name, backend):
    case = CASES[name]
    optimizer = restored(case["checkpoint"], "torch" if "fp64" in name else backend)
    if "spread" not in name:
        assert_same(snapshot(optimizer), case["checkpoint"])
    assert moments_of(optimizer) == case["moments"]
    assert [digest(params_of(step(optimizer, 2))), moments_of(optimizer)] == case["next"]


def test_every_format_and_weight_mode_has_one():
    entries = [entry for case in CASES.values() for entry in case["checkpoint"]["state"].values()]
    assert {entry["format"] for entry in entries} == set(FORMATS_BY_ID)
    assert {entry["weights"] for entry in entries} == set(WEIGHT_MODES_BY_ID)
    assert VERSION in {entry["version"] for entry in entries}


def write(path):
    kinds = [(torch.bfloat16, mode) for mode in WEIGHT_MODES] + [
        (torch.float16, "stochastic"),
        (torch.float16, "kahan"),
    ]
    plans = [(state, *kinds[index % 7], (14, 293), True) for index, state in enumerate(FORMATS)]
    plans += [("int8", torch.float32, "auto", (586, 7), False), ("fp32", torch.float64, "auto", (9,), False)]
    plans += [(f"{state} spread", torch.bfloat16, "auto", (586, 7), False) for state in ("int4", "lossless_bf16")]
    cases = {}
    for state, dtype, weights, shape, amsgrad in plans:
        options = {"state": state.split()[0], "weights": weights, "amsgrad": amsgrad, "seed": 11, "lr": 2**-7}
        optimizer = step(step(leanadam.AdamW([torch.nn.Parameter(values(shape, 0, dtype))], **options), 0), 1)
        case = {"checkpoint": snapshot(optimizer), "moments": moments_of(optimizer)}
        if "spread" in state:  # as sharded runs save it
            stored = spread(optimizer._states()[0][2])
            tensors = {spec.name: stored.tensors[spec.name].clone() for spec in stored.plan.specs}
            case["checkpoint"]["state"][0] |= tensors | marks(stored)
        case["next"] = [digest(params_of(step(optimizer, 2))), moments_of(optimizer)]
        cases["fp64" if dtype == torch.float64 else f"{state} {dtype} {weights}"] = case
    with path.open("xb") as file:
        torch.save(cases, file)


if __name__ == "__main__":
    write(FOLDER / f"version_{VERSION}.pt")
