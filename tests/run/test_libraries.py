"""What a script finds in bitsandbytes and torchao under `leanadam run`."""

import abc
import contextlib
import copy
import importlib
import inspect
import pickle
import sys
from unittest import mock

import bitsandbytes as bnb
import pytest
import torch
import torchao.optim
from torch.distributed.checkpoint.stateful import Stateful

import leanadam
import leanadam_bnb
from leanadam_run import environment, take_over
from support.training import assert_same, make_params, params_of, relative_error, snapshot, through_a_file, train

SHAPES = ((24, 512), (33,), (16, 256))  # torchao quantises only multiples of its block size
THEIR_ADAMS = {name: getattr(torchao.optim, name) for name in torchao.optim.__all__ if "Adam" in name}


@pytest.fixture
def under_run(monkeypatch, tmp_path):
    """Puts this process under `leanadam run`, with the options that it is called with."""

    def start(**options):
        variables = environment.for_command(options, tmp_path / "mark")
        monkeypatch.setenv(environment.VARIABLE, variables[environment.VARIABLE])
        take_over.install()

    with torch.compiler.set_stance("force_eager"):
        yield start
    take_over.uninstall()


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("leanadam")]


def formats(optimizer):
    return [tensor.format for tensor in optimizer.memory().tensors]


def moved(optimizer):
    start = make_params(shapes=SHAPES)
    by_shape = {param.shape: param for param in params_of(optimizer)}
    return torch.cat([(by_shape[each.shape] - each).detach().flatten() for each in start])


def test_every_way_of_naming_a_class_gives_ours_and_the_undo_gives_theirs(under_run):
    def everything():
        modules = [sys.modules[name] for name in sys.modules if name.startswith(("bitsandbytes", "torchao.optim"))]
        found = {(module.__name__, key): value for module in modules for key, value in vars(module).items()}
        return found | {"constructor": bnb.optim.optimizer.Optimizer8bit.__init__}

    before = everything()
    under_run()
    changed = {key[1] for key, value in everything().items() if value is not before[key] and key != "constructor"}
    assert changed == {*leanadam_bnb.optim.__all__, *torchao.optim.__all__} - {"GlobalOptimManager"}
    for key, value in everything().items():
        assert key[1] not in changed or issubclass(value, leanadam.Optimizer), key
    optimizer = importlib.import_module("bitsandbytes.optim.adamw").AdamW8bit(make_params())
    assert isinstance(optimizer, bnb.optim.AdamW8bit)
    assert not isinstance(optimizer, bnb.optim.Lion8bit)
    take_over.uninstall()
    assert all(value is before[key] for key, value in everything().items())
    take_over.install()


def test_torchaos_older_home_is_taken_over_too(under_run, tmp_path, monkeypatch):
    """Before 0.11, the same files were in `torchao.prototype.low_bit_optim`."""
    (tmp_path / "low_bit_optim").symlink_to(torchao.optim.__path__[0])
    prototype = importlib.import_module("torchao.prototype")
    monkeypatch.setattr(prototype, "__path__", [*prototype.__path__, str(tmp_path)])
    under_run()
    with (
        mock.patch.dict(sys.modules),
        mock.patch.dict(vars(prototype)),
        mock.patch("torch.serialization.add_safe_globals"),
    ):
        from torchao.prototype.low_bit_optim.adam import AdamW4bit
    assert issubclass(AdamW4bit, leanadam.Optimizer)


@pytest.mark.parametrize("name", ["PagedAdamW8bit", "Adam8bit", "Lion8bit"])
def test_a_bitsandbytes_class_trains_as_the_adapters_and_says_so_once(under_run, name, caplog, tmp_path):
    expected = snapshot(train(getattr(leanadam_bnb.optim, name)(make_params(), 0.01, announce=False), 2))
    under_run()
    assert not (tmp_path / "mark").exists()
    assert "min_8bit_size" in inspect.signature(getattr(bnb.optim, name)).parameters
    optimizer = train(getattr(bnb.optim, name)(make_params(), 0.01), 2)
    assert_same(snapshot(optimizer), expected)
    (line,) = said(caplog)
    assert line.startswith(f"leanadam runs {name}: state int8")
    assert (tmp_path / "mark").exists()
    assert_same(snapshot(train(pickle.loads(pickle.dumps(optimizer)), 1)), snapshot(train(optimizer, 1)))


def test_the_command_line_overrides_the_class_but_not_a_parameters_own_32_bits(under_run):
    under_run(state="int4", placement="cpu", weights="kahan")
    embedding, params = bnb.nn.Embedding(128, 64), make_params(torch.bfloat16, SHAPES)
    try:
        paged = bnb.optim.PagedAdamW8bit([*params, embedding.weight])
        assert formats(paged) == ["int4", "fp32", "int4", "fp32"]
    finally:
        bnb.optim.GlobalOptimManager.get_instance().initialize()
    for optimizer in (paged, torchao.optim.AdamW8bit(params, bf16_stochastic_round=True)):
        first = optimizer.memory().tensors[0]
        assert (first.format, first.weights) == ("int4", "kahan")
    reference = leanadam.AdamW4bit(params, placement="cpu", weights="kahan")
    assert optimizer.memory().tensors == reference.memory().tensors


def test_an_optimizer_that_we_lack_is_left_alone_and_said_to_be(under_run, caplog, tmp_path):
    expected = moved(train(bnb.optim.RMSprop8bit(make_params(shapes=SHAPES)), 1))
    under_run()
    for _ in range(2):
        assert_same(moved(train(bnb.optim.RMSprop8bit(make_params(shapes=SHAPES)), 1)), expected)
    assert said(caplog) == ["leanadam can't stand in for RMSprop8bit, so bitsandbytes runs it."]
    assert not (tmp_path / "mark").exists()


def test_a_subclass_is_ours_unless_it_reaches_into_the_library(under_run, caplog):
    under_run(state="int4")
    calls = []

    class Counting(bnb.optim.AdamW8bit, Stateful, abc.ABC):
        def __init__(self, params):
            super().__init__(params, lr=0.1)

        def step(self, closure=None):
            calls.append("step")
            return super().step(closure)

    class OwnMaths(bnb.optim.AdamW8bit):
        def __init__(self, params):
            bnb.optim.AdamW8bit.__init__(self, params)

        def update_step(self, *arguments):
            calls.append("update_step")

    class OwnState(torchao.optim.AdamW8bit, abc.ABC):
        def warm_up(self, param):
            return self._new_buffer(param, True)

    assert formats(train(Counting(make_params(shapes=SHAPES)), 1))[0] == "int4"
    train(OwnMaths(make_params(shapes=SHAPES[:1])), 1)
    assert calls == ["step", "update_step"]
    assert not isinstance(OwnState(make_params()), leanadam.Optimizer)
    assert [line.split()[2 if "leanadam runs" in line else 5] for line in said(caplog)] == [
        "Counting:",
        "OwnMaths,",
        "OwnState,",
    ]


@pytest.mark.parametrize(
    ("owner", "method"),
    [("base", "update_step"), ("class", "init_state"), ("instance", "get_config")],
)
def test_a_patch_that_our_step_would_skip_is_pointed_out(under_run, owner, method, monkeypatch, caplog):
    under_run()
    optimizer = bnb.optim.AdamW8bit(make_params(), announce=False)
    with pytest.raises(AttributeError, match="start the script without `leanadam run`"):
        getattr(optimizer, method)
    owners = {"base": bnb.optim.optimizer.Optimizer2State, "class": type(optimizer), "instance": optimizer}
    monkeypatch.setattr(owners[owner], method, lambda *_: None, raising=False)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # which patches `step`, to no harm
    train(optimizer, 2)
    (line,) = said(caplog)
    assert f"skips the {method} that the script has patched in" in line


@pytest.mark.parametrize("library", [bnb, torchao])
def test_the_monitor_reports_by_itself_if_the_script_doesnt_know_of_it(under_run, library, caplog):
    under_run(monitor=True)
    train(library.optim.AdamW8bit(make_params(shapes=SHAPES), announce=False, monitor=True), 10)
    optimizer = train(library.optim.AdamW8bit(make_params(shapes=SHAPES), announce=False), 10)
    assert said(caplog) == [f"leanadam, at step 10: {optimizer.health()}"]
    assert "step error 0.0" in caplog.text


@pytest.mark.parametrize("name", torchao.optim.__all__)
def test_torchaos_signatures_and_defaults_hold(under_run, name):
    def arguments():
        found = inspect.signature(getattr(torchao.optim, name).__init__).parameters.values()
        return [(each.name, each.kind, each.default) for each in found if each.kind != each.VAR_KEYWORD]

    theirs = arguments()
    under_run()
    assert [each for each in arguments() if each[0] != "block_size" or name != "_AdamW"] == theirs


@pytest.mark.parametrize("name", THEIR_ADAMS)
def test_torchaos_maths_hold_and_its_run_goes_on(under_run, name):
    under_run(state="fp32")

    def both(shapes, amsgrad=False):
        classes = (THEIR_ADAMS[name], getattr(torchao.optim, name))
        return [cls(make_params(shapes=shapes), 0.1, (0.8, 0.9), 1e-3, 0.5, amsgrad) for cls in classes]

    theirs, ours = both([(33,), (5, 7)], True)  # too small to quantise, so only the maths count
    for optimizer in (theirs, ours):
        train(optimizer, 2).param_groups[0]["lr"].fill_(0.03)
        train(optimizer, 2, first=2)
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=1e-5, atol=1e-6)

    theirs, ours = both(SHAPES)
    ours.load_state_dict(through_a_file(train(theirs, 2).state_dict()))
    with torch.no_grad():
        for mine, other in zip(params_of(ours), params_of(theirs), strict=True):
            mine.copy_(other)
    for optimizer in (theirs, ours):
        optimizer.param_groups[0]["lr"].fill_(0.03)
    assert relative_error(moved(train(ours, 1, first=2)), moved(train(theirs, 1, first=2))) < 1e-4


def test_torchaos_classes_keep_their_format_and_their_rounding(under_run):
    under_run()
    params = make_params(torch.bfloat16, SHAPES[:1])
    found = {name: getattr(torchao.optim, name)(params).memory().tensors[0] for name in THEIR_ADAMS}
    assert [each.format for each in found.values()] == ["int4", "int8", "fp8", "int4", "int8", "fp8", "bf16"]
    assert {each.weights for each in found.values()} == {"nearest"}
    optimizer = train(torchao.optim.AdamW8bit(params, bf16_stochastic_round=True, block_size=64), 1)
    assert (optimizer.memory().tensors[0].weights, optimizer.param_groups[0]["block_size"]) == ("stochastic", 64)
    assert_same(snapshot(train(copy.deepcopy(optimizer), 1)), snapshot(train(optimizer, 1)))


@contextlib.contextmanager
def a_gpu_for_torchao():
    """Its offloading insists on one. Streams and pinning change no number, so they are left out."""
    empty_like = torch.empty_like
    with (
        mock.patch("torchao.optim.cpu_offload.get_available_devices", return_value=["cuda"]),
        mock.patch.multiple(torch.cuda, Stream=mock.Mock, current_stream=mock.Mock, stream=contextlib.nullcontext),
        mock.patch("torch.Tensor.record_stream"),
        mock.patch("torch.empty_like", lambda *given, pin_memory=False, **rest: empty_like(*given, **rest)),
    ):
        yield


def descend(optimizer, params, steps):
    for _ in range(steps):
        sum((param * 9 + 1).sin().sum() for param in params).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize("offload_gradients", [False, True])
@pytest.mark.parametrize(("inner", "tolerance"), [("AdamW", 1e-5), ("Adam", 1e-5), ("AdamW8bit", 0.05)])
def test_cpu_offload_trains_as_torchaos_and_resumes_its_run(under_run, inner, tolerance, offload_gradients):
    def build():
        params = make_params(shapes=SHAPES)
        groups = [{"params": params[:2], "weight_decay": 0.5}, {"params": params[2:], "lr": 0.003}]
        kind = getattr(torchao.optim if "bit" in inner else torch.optim, inner)
        return torchao.optim.CPUOffloadOptimizer(groups, kind, offload_gradients=offload_gradients, lr=0.01), params

    def change(params):
        return torch.cat([(a - b).detach().flatten() for a, b in zip(params, make_params(shapes=SHAPES), strict=True)])

    with a_gpu_for_torchao():
        theirs, their_params = build()
        saved = through_a_file([descend(theirs, their_params, 2).state_dict(), their_params])
        descend(theirs, their_params, 2)
    under_run()
    (fresh, fresh_params), (resumed, resumed_params) = build(), build()
    assert isinstance(fresh, torchao.optim.CPUOffloadOptimizer)
    assert [float(group["lr"]) for group in fresh.param_groups] == [float(group["lr"]) for group in theirs.param_groups]
    resumed.load_state_dict(saved[0])
    for param, weights in zip(resumed_params, saved[1], strict=True):
        param.data.copy_(weights)
    descend(fresh, fresh_params, 4)
    descend(resumed, resumed_params, 2)
    for params in (fresh_params, resumed_params):
        assert relative_error(change(params), change(their_params)) < tolerance
    assert bool(fresh.memory().gradient_bytes) == offload_gradients


def test_cpu_offload_around_another_class_stays_torchaos(under_run, caplog):
    under_run()
    with a_gpu_for_torchao():
        optimizer = torchao.optim.CPUOffloadOptimizer(make_params(), torch.optim.SGD, lr=0.1)
    assert type(optimizer).__module__ == "torchao.optim.cpu_offload"
    assert said(caplog) == ["leanadam can't stand in for CPUOffloadOptimizer around SGD, so torchao runs it."]


def test_a_subclass_of_cpu_offload_keeps_its_own_arguments(under_run):
    under_run()

    class Offloaded(torchao.optim.CPUOffloadOptimizer):
        def __init__(self, params, lr, inner=torch.optim.AdamW):
            super().__init__(params, inner, lr=lr)
            self.rates = {group["lr"] for group in self.param_groups}

    optimizer = Offloaded(make_params(), 0.5)
    assert (isinstance(optimizer, leanadam.Optimizer), optimizer.rates) == (True, {0.5})
    with pytest.raises(ValueError, match=r"Offloaded around .*SGD"):
        Offloaded(make_params(), 0.5, torch.optim.SGD)


@pytest.mark.parametrize(
    ("library", "name"), [(bnb, "AdamW8bit"), (torchao, "AdamW4bit"), (torchao, "CPUOffloadOptimizer")]
)
def test_lightnings_wrapper_which_subclasses_at_run_time_steps_ours(under_run, library, name):
    from lightning.fabric import Fabric

    under_run()
    plain, wrapped = (getattr(library.optim, name)(make_params(), lr=0.01) for _ in range(2))
    wrapped = Fabric(accelerator="cpu").setup_optimizers(wrapped)
    assert isinstance(wrapped, leanadam.Optimizer)
    assert_same(snapshot(train(wrapped, 2)), snapshot(train(plain, 2)))
