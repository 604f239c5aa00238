"""`SwapScheduler` under a real Lightning Trainer, whose device is the simulated one."""

import lightning
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

import leanadam
from leanadam_lightning import SwapScheduler, configure_optimizers
from support.lightning_runs import make_trainer
from support.training import assert_same, randn, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

LAYERS, SIZE, BUDGET = 4, 256, 2**20
WEIGHT_BYTES = LAYERS * SIZE * SIZE * 4


class AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


class Module(lightning.LightningModule):
    def __init__(self, manual_every=None):
        super().__init__()
        self.weights = nn.ParameterList(randn((SIZE, SIZE), index) / 16 for index in range(LAYERS))
        self.manual_every, self.automatic_optimization = manual_every, manual_every is None

    def training_step(self, batch, batch_idx):
        for weight in self.weights:
            batch = (batch @ weight).tanh()
        loss = batch.square().mean()
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if (batch_idx + 1) % self.manual_every == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return configure_optimizers(self, "adamw_swap", backend="torch", buffer_bytes=BUDGET)


def fit(device, callbacks=(), module=None, ckpt_path=None, **options):
    strategy = SingleDeviceStrategy(device, accelerator=AnyDevice())
    trainer = make_trainer(accelerator="auto", strategy=strategy, callbacks=list(callbacks), **options)
    trainer.fit(
        module or Module(), torch.utils.data.DataLoader(randn((10, SIZE), 9), batch_size=2), ckpt_path=ckpt_path
    )
    return trainer


def record_prefetches(monkeypatch):
    """For each prefetch that copied anything: the batch, and how many gradients the backward pass had made."""
    seen, now, stock = [], {}, leanadam.Adam.prefetch

    def prefetch(optimizer):
        before = optimizer.traffic().to_device_bytes
        stock(optimizer)
        if optimizer.traffic().to_device_bytes > before:
            assert optimizer.memory().device_bytes <= BUDGET
            seen.append((now["batch"], now["gradients"]))

    def count(param):
        now["gradients"] += 1

    monkeypatch.setattr(leanadam.Adam, "prefetch", prefetch)
    return seen, LambdaCallback(
        on_train_start=lambda _, module: [param.register_post_accumulate_grad_hook(count) for param in module.weights],
        on_train_batch_start=lambda *arguments: now.update(batch=arguments[-1], gradients=0),
    )


@pytest.mark.parametrize(("prefetch_at", "gradients"), [(0, 0), (0.5, 2), (1, 4)])
def test_copies_start_at_the_chosen_point_of_batches_that_step(device, monkeypatch, prefetch_at, gradients):
    seen, recorder = record_prefetches(monkeypatch)
    held = []
    checker = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: held.append(trainer.optimizers[0].memory().device_bytes)
    )
    scheduled = fit(device, [recorder, SwapScheduler(prefetch_at), checker], accumulate_grad_batches=2)
    # Five batches an epoch. Before the first step there is no state to fetch.
    assert seen == [(batch, gradients) for batch in (3, 4, 1, 3, 4)]
    assert held[1:] == [0] * 9  # the first is a forecast
    # Nothing that was prefetched came twice.
    assert scheduled.callback_metrics["leanadam/to_device_bytes"] == 2 * WEIGHT_BYTES
    assert scheduled.callback_metrics["leanadam/to_host_bytes"] == 2 * WEIGHT_BYTES
    assert scheduled.callback_metrics["leanadam/waited_seconds"] > 0
    assert_same(snapshot(scheduled.optimizers[0]), snapshot(fit(device, accumulate_grad_batches=2).optimizers[0]))


def test_under_manual_optimisation_it_follows_the_last_cycle(device, monkeypatch):
    seen, recorder = record_prefetches(monkeypatch)
    fit(device, [recorder, SwapScheduler(0.5)], Module(manual_every=2), limit_train_batches=4)
    assert seen == [(3, 2), (1, 2), (3, 2)]


def test_a_skipped_step_and_an_exception_give_the_buffers_back(device):
    held, module = [], Module()

    def note(trainer, *_):
        held.append(trainer.optimizers[0].memory().device_bytes > 0)

    def step_skip_and_fail(epoch, batch_idx, optimizer, closure):
        if batch_idx == 0:
            optimizer.step(closure)
            return
        closure()
        note(module.trainer)
        if batch_idx == 2:
            raise ZeroDivisionError

    module.optimizer_step = step_skip_and_fail
    with pytest.raises(ZeroDivisionError):
        fit(device, [SwapScheduler(), LambdaCallback(on_train_batch_end=note, on_exception=note)], module)
    assert held == [False, True, False, True, False]


def test_lightning_never_takes_the_state_to_the_device(device, simulator, tmp_path):
    fit(device, max_epochs=1).save_checkpoint(tmp_path / "half.ckpt")
    uploaded = []
    start = simulator.METER.uploaded
    counter = LambdaCallback(on_train_start=lambda *_: uploaded.append(simulator.METER.uploaded - start))
    resumed = fit(device, [SwapScheduler(), counter], ckpt_path=tmp_path / "half.ckpt")
    assert uploaded == [pytest.approx(WEIGHT_BYTES, abs=100)]
    assert_same(snapshot(resumed.optimizers[0]), snapshot(fit(device).optimizers[0]))
