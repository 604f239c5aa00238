"""What the Trainer's user sees of the optimizer: the line that says what runs, and the figures of `health()`."""

import pytest
import torch
import transformers
from transformers.integrations import rewrite_logs

import leanadam
import leanadam_hf
from support.hf_runs import make_arguments, make_model, make_trainer, rows

FIGURES = ("skipped_steps", "non_finite_weights", "step_error", "step_gain", "weight_noise")


class Reporter(transformers.TrainerCallback):
    """TensorBoard's and the other reporting callbacks read the logs in this way."""

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.scalars = rewrite_logs(logs)


@pytest.fixture
def registered():
    leanadam_hf.register()
    yield
    leanadam_hf.unregister()


def ours(logs):
    return {name.removeprefix("leanadam/"): value for name, value in logs.items() if name.startswith("leanadam/")}


@pytest.mark.usefixtures("registered")
def test_the_monitors_figures_reach_the_history_and_the_reporters_and_its_advice_is_given_once(tmp_path, caplog):
    arguments = {"optim": "adamw_4bit", "optim_args": "monitor=true", "learning_rate": 1e-6, "logging_steps": 4}
    trainer = make_trainer(tmp_path, make_model().bfloat16(), max_steps=16, save_strategy="no", **arguments)
    trainer.callback_handler.callbacks.insert(0, reporter := Reporter())  # they come before the user's
    callbacks = list(trainer.callback_handler.callbacks)
    assert not ours(trainer.train().metrics)
    figures = trainer.optimizer.optimizer.health().metrics()
    assert tuple(figures) == FIGURES
    assert [tuple(ours(each)) for each in trainer.state.log_history] == [FIGURES] * 5
    assert ours(trainer.state.log_history[-1]) == figures
    assert {name: reporter.scalars[f"train/leanadam/{name}"] for name in FIGURES} == figures
    assert caplog.text.count("leanadam runs AdamW4bit: state int4") == caplog.text.count("weights='residual'") == 1
    assert trainer.callback_handler.callbacks == callbacks


@pytest.mark.usefixtures("registered")
def test_without_the_monitor_the_logs_are_as_they_were(tmp_path):
    trainer = make_trainer(tmp_path, optim="adamw_8bit", max_steps=2, logging_steps=1, save_strategy="no")
    trainer.train()
    assert not any(map(ours, trainer.state.log_history))


def test_log_health_needs_no_patch_and_counts_what_the_trainers_scaler_skips(tmp_path):
    model = make_model()
    arguments = make_arguments(tmp_path, max_steps=4, logging_steps=2, save_strategy="no")
    optimizers = leanadam.AdamW8bit(model.parameters()), None
    trainer = transformers.Trainer(model, arguments, train_dataset=rows(), optimizers=optimizers)
    leanadam_hf.log_health(trainer)
    # What fp16=True sets up, which accelerate does only on an accelerator.
    trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**70, backoff_factor=2.0**-32)
    try:
        trainer.train()
    finally:
        trainer.accelerator.state._reset_state(reset_partial_state=True)
    assert ours(trainer.state.log_history[1]) == {"skipped_steps": 2, "non_finite_weights": 0}
    assert {int(entry["step"]) for entry in optimizers[0].state.values()} == {2}
