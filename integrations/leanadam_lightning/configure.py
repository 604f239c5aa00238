"""The body of a `LightningModule.configure_optimizers`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

import leanadam
from leanadam_lightning import under_fsdp
from leanadam_lightning.health_logger import add_health_logger
from leanadam_lightning.schedules import ScheduleName, rate_factor

# `save_hyperparameters` puts a module's config into its checkpoints, which Lightning loads with `weights_only=True`.
torch.serialization.add_safe_globals([getattr(leanadam, name) for name in leanadam.__all__ if name.endswith("Config")])


def configure_optimizers(
    module: nn.Module,
    optimizer: str | leanadam.Config = "adamw_8bit",
    *,
    no_decay: Iterable[str] = (),
    warmup_steps: int = 0,
    warmup_ratio: float = 0.0,
    schedule: ScheduleName = "constant",
    total_steps: int | None = None,
    **options: Any,
) -> Any:
    """Returns an optimizer for the module's trainable parameters, as `{"optimizer": ..., "lr_scheduler": ...}`.

    Args:
        optimizer: A name from `leanadam.VARIANTS`, or a config.
        no_decay: Parameters whose names contain any of these strings get no weight decay, like biases and norms.
        warmup_steps: The optimizer steps over which the rate rises to `lr`.
        warmup_ratio: The warm-up as a share of the run, in place of `warmup_steps`.
        schedule: After warm-up the rate stays `"constant"`, or falls to zero along a `"linear"` or `"cosine"` curve.
            With no warm-up and a constant rate there is no `"lr_scheduler"`.
        total_steps: The length of the run, by default as the module's trainer estimates it.
        options: The optimizer's keywords, such as `lr`. They override a config's, and may be text.
    """
    if isinstance(optimizer, leanadam.Config):
        config = optimizer.parse(options, **optimizer.keywords())
    else:
        config = leanadam.VARIANTS[optimizer].config.parse(options)
    factor = rate_factor(schedule, warmup_steps, warmup_ratio, lambda: total_steps or _estimated_steps(module))
    shapes = under_fsdp.original_shapes(module, decays=bool(config.keywords()["weight_decay"]))
    groups = _groups(module, [no_decay] if isinstance(no_decay, str) else list(no_decay), shapes)
    overrides = leanadam.match_state_overrides(module, config.state_overrides)
    built = config.build(
        config.groups(module, groups), state_overrides=overrides, announce=True, **under_fsdp.norm_keywords(module)
    )
    if config.gradients != "keep" and (trainer := getattr(module, "_trainer", None)):
        if config.gradients == "release":
            _refuse_for_release(trainer)
        built.register_step_post_hook(lambda *_: _log_norm(module, built.grad_norm))
    _keep_under_deepspeed(getattr(module, "_trainer", None))
    if config.monitor:
        add_health_logger(getattr(module, "_trainer", None))
    if factor is None:
        return {"optimizer": built}
    # A function stays out of checkpoints.
    scheduler = torch.optim.lr_scheduler.LambdaLR(built, lambda step: factor(step))
    return {"optimizer": built, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _refuse_for_release(trainer: Any) -> None:
    remedies = {
        "a precision with no GradScaler, such as 'bf16-true'": getattr(trainer.precision_plugin, "scaler", None),
        "no gradient_clip_val": trainer.gradient_clip_val,
        "accumulate_grad_batches=1": trainer.accumulate_grad_batches > 1,
    }
    if needed := [remedy for remedy, applies in remedies.items() if applies]:
        raise ValueError(
            f"gradients='release' needs a Trainer with {', and '.join(needed)}. "
            "gradients='offload' clips, accumulates and unscales."
        )


def _keep_under_deepspeed(trainer: Any) -> None:
    """With `offload_optimizer`, DeepSpeed takes no optimizer but its own unless its config says so."""
    config = getattr(getattr(trainer, "strategy", None), "config", None)
    if isinstance(config, dict) and "zero_optimization" in config:
        config.setdefault("zero_force_ds_cpu_optimizer", False)
        config.setdefault("zero_allow_untested_optimizer", True)


def _log_norm(module: Any, norm: float | None) -> None:
    if norm is not None:
        module.log("leanadam/grad_norm", norm, on_step=True, on_epoch=False, batch_size=1)


def _estimated_steps(module: nn.Module) -> Any:
    trainer = getattr(module, "_trainer", None)
    return trainer.estimated_stepping_batches if trainer else None


def _groups(module: nn.Module, no_decay: list[str], shapes: dict[torch.Tensor, torch.Size]) -> list[dict[str, Any]]:
    """A tied weight appears once, and is exempt from decay if it is under any of its names."""
    names = dict(module.named_parameters(remove_duplicate=False))
    if unmatched := [part for part in no_decay if not any(part in name for name in names)]:
        raise ValueError(f"no_decay has {unmatched}, which is in no parameter's name.")
    exempt = {
        param
        for name, param in names.items()
        if _is_bias_or_norm(module, name, shapes) or any(part in name for part in no_decay)
    }
    trainable = [param for param in module.parameters() if param.requires_grad]
    if not trainable:
        raise ValueError(f"{type(module).__name__} has no parameter that requires a gradient.")
    groups: list[dict[str, Any]] = [
        {"params": [param for param in trainable if param not in exempt]},
        {"params": [param for param in trainable if param in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _is_bias_or_norm(module: nn.Module, name: str, shapes: dict[torch.Tensor, torch.Size]) -> bool:
    path, _, own_name = name.rpartition(".")
    owner = module.get_submodule(path)
    is_norm = "Norm" in type(owner).__name__ and not any(owner.children())
    param = module.get_parameter(name)
    shape = getattr(param, "ds_shape", shapes.get(param, param.shape))  # ZeRO-3 and FSDP1 leave only vectors
    return is_norm or own_name.endswith("bias") or len(shape) < 2
