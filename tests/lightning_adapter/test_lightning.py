import dataclasses
import importlib
import inspect

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.cli import LightningCLI, OptimizerCallable
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import leanadam
from leanadam import cli
from leanadam_lightning import SwapScheduler, configure_optimizers
from support.lightning_runs import make_module, make_trainer
from support.networks import batches, make_network
from support.training import assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("name", leanadam.VARIANTS)
@pytest.mark.parametrize(("package", "precision"), [(lightning, "bf16-true"), (pytorch_lightning, "bf16-mixed")])
def test_each_name_trains_and_resumes_exactly(tmp_path, name, package, precision):
    def fit(ckpt_path=None, callbacks=(), **options):
        settings = {"precision": precision, "accumulate_grad_batches": 3, "gradient_clip_val": 0.1}
        trainer = make_trainer(package, callbacks=list(callbacks), **settings | options)
        module = make_module(name, package, lr=0.01, warmup_steps=2, schedule="cosine", total_steps=6)
        trainer.fit(module, batches(), ckpt_path=ckpt_path)
        return trainer

    fit(max_epochs=1).save_checkpoint(tmp_path / "half.ckpt")
    (unbroken,), (resumed,) = fit().optimizers, fit(tmp_path / "half.ckpt", [SwapScheduler()]).optimizers
    assert type(unbroken) is leanadam.VARIANTS[name].config.optimizer_class
    assert {entry["step"].item() for entry in resumed.state_dict()["state"].values()} == {6}
    assert_same(snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize(
    ("gradients", "settings"), [("offload", {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1}), ("release", {})]
)
def test_taking_gradients_trains_as_keeping_them_and_logs_the_true_norm(gradients, settings):
    norms = []

    def note_norm(trainer, module, optimizer):
        norms.append(torch.nn.utils.get_total_norm([param.grad for param in module.parameters()]).item())

    kept, taken = (make_module("lean_adamw", lr=0.01, eps=1e-3, gradients=mode) for mode in ("keep", gradients))
    make_trainer(callbacks=[LambdaCallback(on_before_optimizer_step=note_norm)], **settings).fit(kept, batches())
    (trainer := make_trainer(**settings)).fit(taken, batches())
    torch.testing.assert_close(taken.state_dict(), kept.state_dict(), rtol=0, atol=1e-6)
    if gradients == "offload":
        assert trainer.callback_metrics["leanadam/grad_norm"].item() == pytest.approx(norms[-1], rel=1e-5)
        assert min(norms) > 0.1


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_offloaded_gradients_are_unscaled_and_clipped_as_kept_ones_through_overflows(algorithm):
    outcomes = []
    for gradients in ("keep", "offload"):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, backoff_factor=2.0**-12)
        settings = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
        module = make_module("lean_adamw", lr=0.01, eps=1e-3, gradients=gradients)
        make_trainer(plugins=[MixedPrecision("16-mixed", "cpu", scaler)], **settings).fit(module, batches())
        outcomes.append([module.state_dict(), scaler.get_scale()])
    torch.testing.assert_close(*outcomes, rtol=0, atol=1e-5)
    assert scaler.get_scale() == 2**10


@pytest.mark.parametrize(
    ("gradients", "settings", "remedy"),
    [
        ("release", {"gradient_clip_val": 1}, "no gradient_clip_val"),
        ("release", {"accumulate_grad_batches": 2}, "accumulate_grad_batches=1"),
    ],
)
def test_settings_that_a_gradient_mode_cannot_honour_are_refused_up_front(gradients, settings, remedy):
    with pytest.raises(ValueError, match=remedy):
        make_trainer(**settings).fit(make_module(gradients=gradients), batches())


def test_a_converted_checkpoint_resumes_as_the_original_does(tmp_path):
    trainer = make_trainer(max_epochs=1)
    trainer.fit(make_module("adamw_8bit", warmup_steps=4), batches())
    trainer.save_checkpoint(tmp_path / "int8.ckpt")
    cli.main(["convert", str(tmp_path / "int8.ckpt"), "--to", "int4", "-o", str(tmp_path / "int4.ckpt")])
    trainers = {state: make_trainer() for state in ("int8", "int4")}
    for state, trainer in trainers.items():
        trainer.fit(make_module("adamw_4bit", warmup_steps=4), batches(), ckpt_path=tmp_path / f"{state}.ckpt")
    assert_same(*(snapshot(trainer.optimizers[0]) for trainer in trainers.values()))
    assert (tmp_path / "int4.ckpt").stat().st_size < (tmp_path / "int8.ckpt").stat().st_size - 10_000


def test_accumulation_and_clipping_equal_a_plain_loop_with_torch():
    module, network = make_module("lean_adamw", lr=0.01, weight_decay=0), make_network()
    make_trainer(max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=0.1).fit(module, batches())
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    for index, batch in enumerate(batches()):
        ((network(batch) - batch).square().mean() / 2).backward()
        if index % 2:
            assert nn.utils.clip_grad_norm_(network.parameters(), 0.1) > 0.1
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(module.network.state_dict(), network.state_dict())


def test_groups_exempt_biases_and_norms_and_hold_each_trainable_weight_once():
    model = nn.ModuleDict(
        {
            "words": nn.Embedding(8, 8),
            "frozen": nn.Linear(8, 8),
            "mix": nn.Linear(8, 8),
            "norm": nn.LayerNorm((2, 4)),
            "head": nn.Linear(8, 8, bias=False),
        }
    )
    model.frozen.requires_grad_(False)
    model.head.weight = model.words.weight
    names = {param: name for name, param in model.named_parameters()}

    def groups(**options):
        optimizer = configure_optimizers(model, leanadam.AdamW4bitConfig(weight_decay=0.1), **options)["optimizer"]
        return [
            (group["weight_decay"], [names[param] for param in group["params"]]) for group in optimizer.param_groups
        ]

    exempt = ["mix.bias", "norm.weight", "norm.bias"]
    assert groups() == [(0.1, ["words.weight", "mix.weight"]), (0, exempt)]
    assert groups(no_decay="head", weight_decay="0.2") == [(0.2, ["mix.weight"]), (0, ["words.weight", *exempt])]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"warmup_ratio": 0.5}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ({"warmup_steps": 2, "schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "Cosine"}, [1, 0.933, 0.75, 0.5, 0.25, 0.067]),
    ],
)
def test_the_schedule_is_sized_from_the_trainer(options, expected):
    rates, module = [], make_module(lr=1.0, **options)
    module.on_before_optimizer_step = lambda optimizer: rates.append(optimizer.param_groups[0]["lr"])
    make_trainer(accumulate_grad_batches=3).fit(module, batches())
    assert rates == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": "adamw8bit"}, "Did you mean 'adamw_8bit'"),
        ({"learning_rate": 1}, "no option 'learning_rate'"),
        ({"warmup_ratio": 0.1}, "pass total_steps"),
        ({"warmup_steps": 0.1}, "warmup_ratio"),
        ({"warmup_steps": 1, "warmup_ratio": 0.1}, "not both"),
        ({"schedule": "step"}, "cosine"),
        ({"no_decay": ["embed"]}, "no parameter's name"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        configure_optimizers(make_network(), **arguments)


class TwoOptimizers(lightning.LightningModule):
    def __init__(self, config=leanadam.AdamWSwapConfig(state="int8")):  # noqa: B008
        super().__init__()
        self.save_hyperparameters()
        self.first, self.second = make_network(), make_network()
        self.automatic_optimization = False

    def training_step(self, batch):
        for network, optimizer in zip((self.first, self.second), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(network(batch).square().mean())
            optimizer.clip_grad_norm_(0.1)
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [configure_optimizers(self.first, self.hparams.config), configure_optimizers(self.second, "adamw_4bit")]


def test_manual_optimisation_with_two_optimizers_equals_a_plain_loop(tmp_path):
    half, whole = make_trainer(max_epochs=1), make_trainer(callbacks=[SwapScheduler(0.5)])
    half.fit(TwoOptimizers(), batches())
    half.save_checkpoint(tmp_path / "half.ckpt")
    safely = {"weights_only": True} if "weights_only" in inspect.signature(whole.fit).parameters else {}  # not in 2.4
    whole.fit(TwoOptimizers(), batches(), ckpt_path=tmp_path / "half.ckpt", **safely)
    for trained, choice in zip(whole.optimizers, (leanadam.AdamWSwapConfig(state="int8"), "adamw_4bit"), strict=True):
        network = make_network()
        optimizer = configure_optimizers(network, choice)["optimizer"]
        for batch in [*batches()] * 2:
            network(batch).square().mean().backward()
            optimizer.clip_grad_norm_(0.1)
            optimizer.step()
            optimizer.zero_grad()
        assert_same(snapshot(trained), snapshot(optimizer))


@pytest.mark.parametrize("name", ["adamw_8bit", "cpu_adam"])
def test_fabric_resumes_exactly(tmp_path, name):
    def run(first):
        fabric = lightning.Fabric(accelerator="cpu", precision="bf16-true")
        network = make_network()
        network, optimizer = fabric.setup(network, configure_optimizers(network, name)["optimizer"])
        state = {"network": network, "optimizer": optimizer}
        if first:
            fabric.load(tmp_path / "half.ckpt", state)
        for index, batch in list(enumerate(batches()))[first:]:
            if index == 4 and not first:
                fabric.save(tmp_path / "half.ckpt", state)
            fabric.backward(network(batch).square().mean())
            fabric.clip_gradients(network, optimizer, max_norm=0.1)
            optimizer.step()
            optimizer.zero_grad()
        assert optimizer.memory().allocated
        return snapshot(optimizer)

    assert_same(run(0), run(4))


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = make_network()

    def training_step(self, batch):
        return self.network(batch).square().mean()

    def train_dataloader(self):
        return batches(2)


class WithCallable(Plain):
    def __init__(self, optimizer: OptimizerCallable):
        super().__init__()
        self.make_optimizer = optimizer

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class WithConfig(Plain):
    def __init__(self, optimizer: leanadam.Config):
        super().__init__()
        self.config = optimizer

    def configure_optimizers(self):
        return configure_optimizers(self, self.config)


YAML = """
trainer:
  max_epochs: 1
  accelerator: cpu
  logger: false
  enable_checkpointing: false
  callbacks:
    - class_path: leanadam_lightning.SwapScheduler
      init_args: {prefetch_at: 0.5}

%s
    class_path: leanadam.%s
    init_args: {lr: 1e-2, betas: [0.8, 0.9], weights: kahan, maximize: true}
"""


@pytest.mark.parametrize("name", leanadam.VARIANTS)
@pytest.mark.parametrize("module", [Plain, WithCallable, WithConfig])
def test_lightning_cli_builds_each_variant_from_yaml_saved_on_windows(tmp_path, monkeypatch, name, module):
    config = leanadam.VARIANTS[name].config
    if config.needs_model() and module is not WithConfig:
        pytest.skip("only its config groups a module's parameters")
    betas = "betas" if "betas" in config.options() else "adam_betas"
    key = "optimizer:" if module is Plain else "model:\n  optimizer:"
    text = YAML.replace("betas", betas) % (key, (config if module is WithConfig else config.optimizer_class).__name__)
    (tmp_path / "run.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.chdir(tmp_path)
    cli = LightningCLI(module, args=["fit", "--config", "run.yaml"], auto_configure_optimizers=module is Plain)
    (optimizer,) = cli.trainer.optimizers
    expected = dataclasses.replace(config(), lr=0.01, weights="kahan", maximize=True, **{betas: (0.8, 0.9)}).build(
        [torch.zeros(1)]
    )
    assert (type(optimizer), optimizer.defaults) == (type(expected), expected.defaults)
    assert optimizer.memory().allocated


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("AdamW", torch.optim.AdamW),
        ("Adam", torch.optim.Adam),
        ("AdamW8bit", leanadam.AdamW8bit),
        ("CPUAdam", leanadam.CPUAdam),
        ("leanadam.AdamW", leanadam.AdamW),
    ],
)
def test_a_short_name_in_lightning_cli_means_torchs_optimizer_if_torch_has_one(name, expected, monkeypatch):
    for stand_ins in ("leanadam_run.for_bitsandbytes", "leanadam_run.for_torchao"):
        importlib.import_module(stand_ins)

    def only_known(cls):
        """Other tests import libraries that have such names too."""
        return [each for each in type.__subclasses__(cls) if each.__module__.startswith(("torch.", "leanadam."))]

    monkeypatch.setattr(torch.optim.Optimizer, "__subclasses__", classmethod(only_known), raising=False)
    arguments = ["--optimizer", name, "--trainer.logger", "false"]
    module = LightningCLI(Plain, args=arguments, run=False).model
    assert type(module.configure_optimizers()) is expected
