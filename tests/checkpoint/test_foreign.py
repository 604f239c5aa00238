"""Checkpoints that the real libraries wrote, against those libraries' own decoding."""

from pathlib import Path

import bitsandbytes as bnb
import pytest
import torch
import torchao.optim

import leanadam
from leanadam.checkpoint.files import read_file
from leanadam.cli import main
from support.training import assert_same, make_params, params_of, relative_error, snapshot, through_a_file, train

# torchao quantises only multiples of its block size.
SHAPES = ((24, 512), (17, 301), (33,))


def loaded(checkpoint, params, factory=leanadam.AdamW, **options):
    optimizer = factory([torch.nn.Parameter(param.detach().clone()) for param in params], **options)
    optimizer.load_state_dict(checkpoint)
    return optimizer


def moments(optimizer):
    return [list(optimizer.moments(param)) for param in params_of(optimizer)]


def assert_next_steps_agree(ours, theirs, budget):
    before = [param.detach().clone() for param in params_of(theirs)]
    for start, own, other in zip(before, *(params_of(train(each, 1, 3)) for each in (ours, theirs)), strict=True):
        assert relative_error(own - start, other - start) < budget


def decoded_by_bitsandbytes(entry, block=256):
    return [
        bnb.functional.dequantize_blockwise(codes, absmax=entry[f"absmax{n}"], code=entry[f"qmap{n}"], blocksize=block)
        if (codes := entry[f"state{n}"]).dtype == torch.uint8
        else codes
        for n in (1, 2)
        if f"state{n}" in entry
    ]


@pytest.mark.parametrize("name", ["AdamW8bit", "Adam8bit", "AdamW32bit"])
def test_a_bitsandbytes_run_goes_on(name):
    theirs = train(getattr(bnb.optim, name)(make_params(shapes=SHAPES), lr=0.02, weight_decay=0.5), 3)
    ours = loaded(through_a_file(theirs.state_dict()), params_of(theirs), leanadam.Adam)
    assert_same(moments(ours), [decoded_by_bitsandbytes(theirs.state[param]) for param in params_of(theirs)])
    assert_next_steps_agree(ours, theirs, 0.02)


@pytest.mark.parametrize("name", ["Lion8bit", "Lion32bit"])
def test_a_bitsandbytes_lion_run_goes_on(name):
    theirs = train(getattr(bnb.optim, name)(make_params(shapes=SHAPES), 0.02, (0.95, 0.98), weight_decay=0.5), 3)
    checkpoint = through_a_file(theirs.state_dict())
    ours, coded = (loaded(checkpoint, params_of(theirs), factory) for factory in (leanadam.Lion, leanadam.Lion8bit))
    assert_same(moments(ours), [decoded_by_bitsandbytes(theirs.state[param]) for param in params_of(theirs)])
    assert relative_error(moments(coded)[0][0], moments(ours)[0][0]) < 0.03
    assert ours.param_groups[0].keys() == leanadam.Lion(make_params()).param_groups[0].keys()
    assert_next_steps_agree(ours, theirs, 1e-5)


def test_a_lion_pytorch_run_goes_on():
    saved = torch.load(Path(__file__).with_name("foreign_files") / "lion_pytorch.pt")
    ours = loaded(saved, saved["weights"], leanadam.Lion)
    assert_same(moments(ours), [[each["exp_avg"]] for each in saved["state"].values()])
    torch.testing.assert_close(params_of(train(ours, 1, 3)), saved["next"], rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (leanadam.AdamW8bit, "for the 'adam' rule, and this is 'lion'"),
        (torch.optim.AdamW, "for the 'adam' rule"),
        (lambda params: torch.optim.AdamW(params, eps=0.0), "for the 'adam' rule"),
        (bnb.optim.AdamW8bit, "for the 'adam' rule"),
        (lambda params: bnb.optim.SGD8bit(params, lr=0.1, momentum=0.9), "bitsandbytes.*not plain Adam or Lion[.]"),
        (bnb.optim.RMSprop8bit, "bitsandbytes.*not plain Adam or Lion[.]"),
        (lambda params: torch.optim.SGD(params, momentum=0.9), "nor another rule's"),
    ],
)
def test_lion_refuses_other_optimizers_state_by_name(factory, cause):
    ours = train(leanadam.Lion8bit(make_params(shapes=SHAPES)), 1)
    before = snapshot(ours)
    with pytest.raises(ValueError, match=cause):
        ours.load_state_dict(train(factory(make_params(shapes=SHAPES)), 1).state_dict())
    assert_same(snapshot(ours), before)


def test_older_bitsandbytes_layouts_are_read():
    """They have no nest, and before 0.44 blocks of 2,048. Those releases need a GPU, so this one encodes the blocks."""
    theirs = train(bnb.optim.AdamW8bit(make_params(shapes=SHAPES[:2])), 3)
    entries = [dict(theirs.state[param]) for param in params_of(theirs)]
    for n, moment in enumerate(decoded_by_bitsandbytes(entries[1]), 1):
        codes, state = bnb.functional.quantize_blockwise(moment, entries[1][f"qmap{n}"], blocksize=2048)
        entries[1] |= {f"state{n}": codes, f"absmax{n}": state.absmax}
    ours = loaded({**theirs.state_dict(), "state": dict(enumerate(entries))}, params_of(theirs))
    assert_same(moments(ours), [decoded_by_bitsandbytes(entries[0]), decoded_by_bitsandbytes(entries[1], 2048)])


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8", "Adam8bit"])
@pytest.mark.parametrize("options", [{}, {"block_size": 64}], ids=str)
def test_a_torchao_run_goes_on(name, options, tmp_path):
    factory = leanadam.AdamW if "W" in name else leanadam.Adam
    with torch.compiler.set_stance("force_eager"):
        theirs = getattr(torchao.optim, name)(make_params(shapes=SHAPES), lr=0.02, weight_decay=0.5, **options)
        torch.save(train(theirs, 3).state_dict(), tmp_path / "optimizer.pt")
        entries = [theirs.state[param] for param in params_of(theirs)]
        assert type(entries[0]["exp_avg"]).__name__.startswith("OptimState")
        expected = [[entry[key].dequantize().clone() for key in ("exp_avg", "exp_avg_sq")] for entry in entries]
        for checkpoint in (torch.load(tmp_path / "optimizer.pt"), read_file(tmp_path / "optimizer.pt")):
            ours = loaded(checkpoint, params_of(theirs), factory)
            assert_same(moments(ours), expected)
        assert type(ours.param_groups[0]["lr"]) is float
        assert_next_steps_agree(ours, theirs, 1e-4)

    main(["convert", str(tmp_path), "--to", "fp32", "-o", str(tmp_path / "ours.pt")])
    assert_same(moments(loaded(torch.load(tmp_path / "ours.pt"), params_of(theirs), factory)), expected)


@pytest.mark.parametrize("name", ["deepspeed", "flasht5", "flasht5_kahan"])
def test_a_deepspeed_or_flasht5_run_goes_on(name):
    saved = torch.load(Path(__file__).with_name("foreign_files") / f"{name}.pt")
    ours = loaded(saved, saved["weights"], leanadam.CPUAdam if name == "deepspeed" else leanadam.AdamWScale)
    assert_same(
        moments(ours), [[each["exp_avg"].float(), each["exp_avg_sq"].float()] for each in saved["state"].values()]
    )
    if name.endswith("kahan"):  # its next step is no yardstick, since its decay is outside the sum
        assert_same(ours.state_dict()["state"][0]["compensation"], saved["state"][0]["kahan_comp"])
        return
    for start, own, theirs in zip(saved["weights"], params_of(train(ours, 1, 3)), saved["next"], strict=True):
        assert relative_error(own - start, theirs - start) < 1e-4


@pytest.mark.parametrize("state", ["int8", "int4", "lossless"])
def test_foreign_state_loads_into_any_format(state):
    theirs = train(bnb.optim.AdamW8bit(make_params(shapes=SHAPES)), 3)
    ours = loaded(theirs.state_dict(), params_of(theirs), state=state)
    for own, expected in zip(
        moments(ours)[0], decoded_by_bitsandbytes(theirs.state[params_of(theirs)[0]]), strict=True
    ):
        assert relative_error(own, expected) <= {"int8": 0.03, "int4": 0.5, "lossless": 0}[state]


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (bnb.optim.Lion8bit, "for the 'lion' rule"),
        (lambda params: bnb.optim.SGD8bit(params, lr=0.1, momentum=0.9), "not plain Adam"),
        (bnb.optim.AdEMAMix8bit, "AdEMAMix"),
        (leanadam.Lion8bit, "for the 'lion' rule, and this is 'adam'"),
        (torch.optim.NAdam, "NAdam"),
        (torch.optim.Adamax, "not Adam"),
        (torch.optim.Adafactor, "not an Adam"),
        (lambda params: torch.optim.SGD(params, momentum=0.9), "not an Adam"),
    ],
)
def test_what_is_not_adam_is_refused_by_name(factory, cause):
    ours = train(leanadam.AdamW8bit(make_params(shapes=SHAPES)), 1)
    before = snapshot(ours)
    with pytest.raises(ValueError, match=cause):
        ours.load_state_dict(train(factory(make_params(shapes=SHAPES)), 1).state_dict())
    assert_same(snapshot(ours), before)


def test_zeros_partitions_are_refused_by_name():
    with pytest.raises(ValueError, match="DeepSpeed ZeRO"):
        leanadam.AdamW(make_params()).load_state_dict({"optimizer_state_dict": {"zero_stage": 2}})
