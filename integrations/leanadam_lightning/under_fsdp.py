"""What the parameters no longer tell once FSDP1, which is `strategy="fsdp"`, has flattened them."""

from __future__ import annotations

from typing import Any

from torch import Size, Tensor, nn


def norm_keywords(module: nn.Module) -> dict[str, Any]:
    """The ranks that the optimizer takes the gradient norm over."""
    sharding = [each for each in _wrappers(module) if each.sharding_strategy.name != "NO_SHARD"]
    return {"process_group": sharding[0].process_group} if sharding else {}


def original_shapes(module: nn.Module, decays: bool) -> dict[Tensor, Size]:
    flats = [each._flat_param for each in _wrappers(module) if each._flat_param is not None]
    if decays and any(flat._params is None and flat.requires_grad for flat in flats):
        raise ValueError(
            "FSDP has joined biases and norms with the weights, so they can't be spared weight decay. Use "
            "FSDPStrategy(use_orig_params=True), or weight_decay=0, or build the optimizer yourself."
        )
    return {param: shape for flat in flats for param, shape in zip(flat._params or (), flat._shapes, strict=False)}


def _wrappers(module: nn.Module) -> list[Any]:
    """The outermost is around the module, where only the trainer sees it."""
    model = getattr(getattr(module, "_trainer", None), "model", None)
    modules = (model if isinstance(model, nn.Module) else module).modules()
    return [each for each in modules if type(each).__name__ == "FullyShardedDataParallel"]
