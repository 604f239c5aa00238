"""Keeps DeepSpeed from stepping another optimizer than the one that was asked for."""

from __future__ import annotations

from typing import Any


def config_of(args: Any) -> dict[str, Any] | None:
    """From `deepspeed=`, or from `accelerate launch`. It is a copy of the user's, which the Trainer fills in too."""
    plugin = getattr(args, "deepspeed_plugin", None)
    return None if plugin is None else plugin.deepspeed_config


def keep_the_choice(args: Any) -> None:
    if (config := config_of(args)) is None:
        return
    if "optimizer" in config:
        raise ValueError(
            "DeepSpeed would step the optimizer in its config, and not leanadam's. Delete the config's \"optimizer\" "
            "block: the rate, betas, epsilon and weight decay then come from TrainingArguments."
        )
    # Otherwise, with `offload_optimizer`, accelerate puts DeepSpeedCPUAdam in the place of any other.
    config.setdefault("zero_force_ds_cpu_optimizer", False)


def refuse_built_optimizer(args: Any) -> None:
    if config_of(args) is not None:
        raise ValueError(
            "Under DeepSpeed the Trainer discards the optimizer that it is given in `optimizers`. Name it in "
            "TrainingArguments instead, as in optim='adamw_8bit', or use leanadam_hf.optimizer_cls_and_kwargs."
        )
