"""`leanadam convert --to bitsandbytes`, with the real library continuing what it writes."""

import bitsandbytes
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchao.optim
from bitsandbytes.functional import dequantize_blockwise, quantize_blockwise
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import leanadam
import leanadam_bnb
from leanadam.cli import main
from leanadam.formats import FORMATS
from support import lightning_runs
from support.bitsandbytes_runs import bits, copies, movement_error
from support.networks import batches, make_network
from support.training import assert_same, give_gradients, make_params, params_of, relative_error, train


def convert(source, output, *arguments):
    main(["convert", str(source), "--to", "bitsandbytes", "-o", str(output), *arguments])


@pytest.fixture
def continued(tmp_path):
    """The real library's optimizer, on copies of the weights, having loaded the converted state."""

    def build(optimizer, *arguments, kind=bitsandbytes.optim.AdamW8bit):
        torch.save(optimizer.state_dict(), tmp_path / "ours.pt")
        convert(tmp_path / "ours.pt", tmp_path / "theirs.pt", "--force", *arguments)
        theirs = kind(copies(params_of(optimizer)))
        theirs.load_state_dict(torch.load(tmp_path / "theirs.pt", weights_only=True))
        return theirs

    return build


ADAM, LION = (leanadam.AdamW, bitsandbytes.optim.AdamW8bit), (leanadam.Lion, bitsandbytes.optim.Lion8bit)


@pytest.mark.parametrize(
    ("kinds", "state"),
    [*((ADAM, state) for state in FORMATS), *((LION, state) for state in ("fp32", "bf16", "int8"))],
    ids=lambda each: each if isinstance(each, str) else each[0].__name__,
)
def test_every_format_goes_on(kinds, state, continued):
    ours = train(kinds[0](make_params(), lr=0.02, betas=(0.8, 0.95), weight_decay=0.5, state=state), 5)
    exact = kinds[0](copies(params_of(ours)))
    exact.load_state_dict(ours.state_dict())
    theirs, is_quantised = continued(ours, kind=kinds[1]), state in ("int8", "int4", "fp8")
    assert bits(theirs) == ([8, 8, 32] if is_quantised else [32] * 3)
    assert movement_error(exact, theirs, 3, first=5) < ((0.06 if kinds is ADAM else 0.1) if is_quantised else 1e-5)


@pytest.mark.parametrize(("state", "expected"), [("int4", 8), ("int8", 8), ("bf16", 32), ("fp32", 32)])
def test_factored_state_goes_on_as_adamws(state, expected, continued):
    ours = train(leanadam.AdamWFactored(make_params(shapes=[(96, 128)]), state=state), 5)
    exact = leanadam.AdamW(copies(params_of(ours)))
    exact.load_state_dict(ours.state_dict())
    assert bits(theirs := continued(ours)) == [expected]
    assert movement_error(exact, theirs, 3, first=5) < (0.06 if expected == 8 else 1e-4)


def test_the_bits_can_be_chosen(continued, tmp_path):
    assert bits(continued(train(leanadam.AdamW(make_params()), 1), "--optim-bits", "8")) == [8, 8, 32]
    theirs = continued(ours := train(leanadam.AdamW4bit(make_params()), 2), "--optim-bits", "32")
    written = [(entry["state1"], entry["state2"]) for entry in theirs.state.values()]
    assert_same(written, list(map(ours.moments, params_of(ours))))
    with pytest.raises(SystemExit, match="--optim-bits is for --to bitsandbytes"):
        main(["convert", str(tmp_path / "ours.pt"), "--to", "int4", "--optim-bits", "8", "-o", str(tmp_path / "x")])


def test_its_own_state_comes_back_with_its_own_levels(continued):
    first = train(bitsandbytes.optim.AdamW8bit(make_params(shapes=[(523, 301)])), 2)
    (before,), (after,) = first.state.values(), continued(first).state.values()
    assert after.keys() == before.keys()
    assert_same(
        *({key: entry[key] for key in ("step", "qmap1", "qmap2", "state2", "absmax2")} for entry in (after, before))
    )
    first_moments = (entry["qmap1"][entry["state1"].long()] for entry in (after, before))
    assert relative_error(*first_moments) < 0.01  # it has no level at -1, so a block's scale may shrink


def test_the_codes_are_as_precise_as_its_own(continued):
    ours = train(leanadam.AdamW(make_params(shapes=[(601, 7)])), 5)
    (entry,) = continued(ours, "--optim-bits", "8").state.values()
    for n, moment in enumerate(ours.moments(*params_of(ours)), 1):
        grid = {"code": entry[f"qmap{n}"], "blocksize": 256}
        written = dequantize_blockwise(entry[f"state{n}"], absmax=entry[f"absmax{n}"], **grid)
        own = dequantize_blockwise(*quantize_blockwise(moment, **grid))
        assert relative_error(written, moment) <= 1.001 * relative_error(own, moment)


def test_other_libraries_state_goes_on(continued):
    stock = train(torch.optim.AdamW(make_params()), 2)
    assert movement_error(stock, continued(stock), 2, first=2) < 1e-4
    with torch.compiler.set_stance("force_eager"):
        other = train(torchao.optim.AdamW8bit(make_params(shapes=[(24, 512), (33,)])), 2)
        assert bits(theirs := continued(other)) == [8, 32]
        assert movement_error(other, theirs, 1, first=2) < 0.03


def test_a_count_that_bf16_cant_hold_a_tensor_rate_and_any_strides_go_on(continued, capsys):
    param = torch.nn.Parameter(make_params(torch.bfloat16, [(16, 8, 6, 6)])[0].to(memory_format=torch.channels_last))
    ours = train(leanadam.AdamW8bit([param], lr=torch.tensor(0.0625), weights="kahan"), 2)
    ours.set_moments(param, *ours.moments(param), step=1001)
    assert movement_error(ours, theirs := continued(ours), 1, first=2) < 0.03
    assert [entry["step"] for entry in theirs.state.values()] == [1002]
    assert "bitsandbytes has no place for the weights' extra bits" in capsys.readouterr().out


def test_rare_and_broken_elements_harm_no_other(continued):
    (param,) = make_params(shapes=[(64, 256)])
    ours = leanadam.AdamW([param], weight_decay=0)
    give_gradients([param], 0)
    param.grad[0] = torch.tensor([1.0, 0.0, *[1e-4] * 254])  # their squares round to the level 0
    param.grad[1, 0] = torch.inf
    ours.step()
    param.data.zero_()
    (moved,) = params_of(theirs := continued(ours, "--optim-bits", "8"))
    moved.grad = torch.zeros_like(moved)
    theirs.step()
    assert moved.abs().max() < 2e-3
    assert moved[:2, :2].ne(0).tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda params: leanadam.AdamW8bit(params, amsgrad=True), "amsgrad=True"),
        (lambda params: torch.optim.AdamW(params, amsgrad=True), "amsgrad=True"),
        (lambda params: leanadam.Lion(params, maximize=True), "maximize=True"),
        (lambda params: leanadam.CPUAdam(params, bias_correction=False), "bias_correction=False"),
        (lambda params: leanadam.Adam8bit(params, weight_decay=0.1), "L2 weight decay"),
        (leanadam.AdamWScale, "'rms_scaled' rule"),
        (lambda params: leanadam.Muon(params[:2]), "'muon' rule"),
        (lambda _: leanadam.AdamW(make_params(torch.float64)), "parameter 0 is float64"),
    ],
)
def test_what_it_cant_continue_is_refused_by_name(build, cause, continued, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        continued(train(build(make_params()), 1))
    assert [each.name for each in tmp_path.iterdir()] == ["ours.pt"]


def test_lightning_resumes(tmp_path):
    trainer, module = lightning_runs.make_trainer(max_epochs=1), lightning_runs.make_module()
    module.configure_optimizers = lambda: leanadam_bnb.optim.AdamW8bit(module.parameters(), lr=0.003)
    trainer.fit(module, batches())
    trainer.save_checkpoint(tmp_path / "ours.ckpt")
    convert(tmp_path / "ours.ckpt", tmp_path / "theirs.ckpt")
    start, ends = module.network[0].weight.detach().clone(), []
    for name, library in (("ours", leanadam_bnb.optim), ("theirs", bitsandbytes.optim)):
        module.configure_optimizers = lambda library=library: library.AdamW8bit(module.parameters())
        lightning_runs.make_trainer().fit(module, batches(), ckpt_path=tmp_path / f"{name}.ckpt")
        ends.append(module.network[0].weight.detach() - start)
    assert relative_error(*ends) < 0.05


def test_fairseqs_file_names_the_stock_optimizer(tmp_path):
    ours = train(leanadam.AdamW8bit(make_params()), 2)
    saved = {"optimizer_history": [{"optimizer_name": "LeanAdamW8bit"}], "last_optimizer_state": ours.state_dict()}
    torch.save(saved, tmp_path / "ours.pt")
    convert(tmp_path / "ours.pt", tmp_path / "theirs.pt")
    converted, theirs = torch.load(tmp_path / "theirs.pt"), bitsandbytes.optim.Adam8bit(copies(params_of(ours)))
    assert converted["optimizer_history"] == [{"optimizer_name": "FairseqAdam"}]
    theirs.load_state_dict(converted["last_optimizer_state"])
    assert movement_error(ours, theirs, 1, first=2) < 0.03


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_goes_on_once_it_is_one_file(tmp_path):
    ours = train(leanadam.AdamW8bit((network := make_network()).parameters()), 2)
    dcp.save({"optimizer": get_optimizer_state_dict(network, ours)}, checkpoint_id=tmp_path / "folder")
    dcp_to_torch_save(tmp_path / "folder", tmp_path / "ours.pt")
    convert(tmp_path / "ours.pt", tmp_path / "theirs.pt")
    theirs = bitsandbytes.optim.AdamW8bit(copies(params_of(ours)))
    theirs.load_state_dict(torch.load(tmp_path / "theirs.pt")["optimizer"])
    assert movement_error(ours, theirs, 1, first=2) < 0.03
