"""What Lightning's user sees of the optimizer: the line that says what runs, and the figures of `health()`."""

import csv

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

import leanadam_lightning
from support.lightning_runs import make_module, make_trainer
from support.networks import batches

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def test_the_monitors_figures_reach_the_logger_and_its_advice_is_given_once(tmp_path, caplog):
    module, logger = make_module("adamw_4bit", monitor=True, lr=1e-6), CSVLogger(tmp_path)
    trainer = make_trainer(logger=logger, log_every_n_steps=4, precision="bf16-true", accumulate_grad_batches=2)
    trainer.fit(module, batches(16))
    with open(logger.experiment.metrics_file_path) as file:
        rows = list(csv.DictReader(file))
    figures = trainer.optimizers[0].health().metrics()
    assert [int(row["step"]) for row in rows] == [3, 7, 11, 15]
    assert {name: float(rows[-1][f"leanadam/{name}"]) for name in figures} == pytest.approx(figures)
    assert len(figures) == 5
    assert caplog.text.count("leanadam runs AdamW4bit: state int4") == caplog.text.count("weights='residual'") == 1


def test_the_callback_counts_what_a_scaler_skips_although_lightning_asks_as_a_scaler_does():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**70, backoff_factor=2.0**-32)
    options = {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "gradient_clip_val": 1.0, "max_epochs": 1}
    trainer = make_trainer(lightning, callbacks=[leanadam_lightning.HealthLogger()], log_every_n_steps=5, **options)
    trainer.fit(make_module(), batches(5))
    assert {int(entry["step"]) for entry in trainer.optimizers[0].state.values()} == {3}
    assert trainer.callback_metrics["leanadam/skipped_steps"] == 2
