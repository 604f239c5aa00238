"""Checkpoints of each released format, which must open whole for good.

A file `golden/*.pt` holds checkpoints taken after two steps, and the moments that each decodes to. It is never
rewritten. The outcome of a third step depends on the encoders and the arithmetic, which may change, so it is kept apart
in `golden/next_step.json`. (The key "next" in `version_1.pt` is the first release's outcome, and is not used.)

    PYTHONPATH=tests python tests/checkpoint/test_golden.py                       # writes next_step.json again
    PYTHONPATH=tests python tests/checkpoint/test_golden.py NAME CLASS STATE...   # first adds golden/NAME.pt
"""

import itertools
import json
import sys

import pytest
import torch

import leanadam
from leanadam.formats import FORMATS_BY_ID
from leanadam.state.marks import VERSION
from leanadam.weights import WEIGHT_MODES, WEIGHT_MODES_BY_ID
from support.cases import BACKENDS, build
from support.golden import FOLDER, digest, moments_of, values
from support.training import assert_same, params_of, snapshot

NEXT_STEP = FOLDER / "next_step.json"


def read_cases():
    paths = sorted(FOLDER.glob("*.pt"))
    return {f"{path.stem}, {name}": case for path in paths for name, case in torch.load(path).items()}


CASES = read_cases()


def step(optimizer, number):
    for param in params_of(optimizer):
        param.grad = values(param.shape, number + 1, param.dtype)
    optimizer.step()
    return optimizer


def restored(case, backend):
    checkpoint = case["checkpoint"]
    (group,) = checkpoint["param_groups"]
    params = [torch.nn.Parameter(each.clone()) for each in checkpoint["weights"]]
    kind = getattr(leanadam, case.get("class", "Adam"))
    optimizer = build(kind, params, backend, state=group["state"], block_size=group["block_size"])
    optimizer.load_state_dict(checkpoint)
    return optimizer


def next_step(optimizer):
    step(optimizer, 2)
    return {"weights": digest(params_of(optimizer)), "moments": moments_of(optimizer)}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_it_opens_whole_and_goes_on_to_the_same_bits_on_every_backend(name, backend, request):
    is_rare = name.startswith(("factored, int8", "factored, bf16", "factored, fp32", "version_1, lossless "))
    if backend == "triton" and is_rare and not request.config.getoption("full"):
        pytest.skip("each format compiles kernels of its own: run with --full")
    case = CASES[name]
    optimizer = restored(case, "torch" if "fp64" in name else backend)
    if "spread" not in name:  # those have scales for each element, as sharded runs save them
        assert_same(snapshot(optimizer), case["checkpoint"])
    assert moments_of(optimizer) == case["moments"]
    assert next_step(optimizer) == json.loads(NEXT_STEP.read_text())[name], "if this is meant, see the docstring"


def test_every_format_and_weight_mode_has_one():
    entries = [entry for case in CASES.values() for entry in case["checkpoint"]["state"].values()]
    assert {entry["format"] for entry in entries} == set(FORMATS_BY_ID)
    assert {entry["weights"] for entry in entries} == set(WEIGHT_MODES_BY_ID)
    assert VERSION in {entry["version"] for entry in entries}


def add_file(name, kind, *states):
    """Each state in blocks along rows and in flat blocks, with the weight modes in turn."""
    is_factored = kind == "AdamWFactored"  # which has no flat blocks, and knows stacks
    cases, modes = {}, itertools.cycle(["stochastic"] if is_factored else WEIGHT_MODES)
    for state, shape in itertools.product(states, [(17, 243), (2, 16, 136)] if is_factored else [(14, 293), (586, 7)]):
        shape = (shape[0], 1) if state == "fp64" else shape  # every size has this format, and small ones save space
        params = [torch.nn.Parameter(values(shape, 0, torch.float64 if state == "fp64" else torch.bfloat16))]
        options = {"state": "fp32" if state == "fp64" else state, "weights": next(modes), "seed": 11, "lr": 2**-7}
        options |= {"ns_steps": 0} if kind == "Muon" else {}  # a matmul's bits depend on the machine
        optimizer = getattr(leanadam, kind)(params, **options)
        step(step(optimizer, 0), 1)
        cases[f"{state} {shape}"] = {"class": kind, "checkpoint": snapshot(optimizer), "moments": moments_of(optimizer)}
    with (FOLDER / f"{name}.pt").open("xb") as file:
        torch.save(cases, file)


if __name__ == "__main__":
    if sys.argv[1:]:
        add_file(*sys.argv[1:])
    outcomes = {name: next_step(restored(case, "torch")) for name, case in read_cases().items()}
    NEXT_STEP.write_text(json.dumps(outcomes, indent=2) + "\n")
