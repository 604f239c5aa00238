"""What `capturable=True` refuses. A replay runs no Python, so all that changes must be on the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor

from leanadam.options.groups import Groups
from leanadam.options.keywords import Settings
from leanadam.step.launch_plan import LaunchPlan
from leanadam.step.on_device import is_device_rate, obstacle
from leanadam.tensors.shards import is_distributed


def refuse_plan(plan: LaunchPlan, settings: Settings) -> None:
    """At any step, so that a program learns of it as it warms up. On the CPU the keyword means nothing."""
    if all(param.is_cpu for param in plan.params):
        return
    if settings["placement"] != "device":
        _refuse(f"placement='{settings['placement']}'", "keep the state on the device")
    if settings["gradients"] != "keep":
        _refuse(f"gradients='{settings['gradients']}'", "use gradients='keep'")
    if resized := [coding.format.name for coding in plan.codings if coding.resized]:
        _refuse(f"state='{resized[0]}', whose size changes at each step", "use a format of fixed size")
    if transformed := [batch.rule.name for (batch,) in plan.batches() if batch.chunks]:
        _refuse(f"the '{transformed[0]}' rule, which takes new scratch at each step", "step outside the graph")
    if found := obstacle(plan):
        _refuse(found, "it needs the 'triton' backend, and all parameters on one GPU")


def refuse_groups(groups: Groups, settings: Mapping[str, Any]) -> None:
    """During a capture, before anything is read."""
    if not settings["capturable"]:
        raise RuntimeError("leanadam's step can be captured in a CUDA graph only with capturable=True.")
    for key, value in (item for group in groups for item in group.items() if item[0] != "params"):
        has_tensor = any(isinstance(each, Tensor) for each in (value if isinstance(value, tuple | list) else [value]))
        if has_tensor and key == "lr" and not is_device_rate(value):
            _refuse("an lr that is a tensor on the CPU, which no replay would read", "put it on the parameters' device")
        if has_tensor and key in ("betas", "eps", "weight_decay"):
            _refuse(f"a tensor as {key}, which no replay would read", "give a number")


def refuse_tensors(params: Sequence[Tensor], grads: Sequence[Tensor], takes_sums: bool, process_group: Any) -> None:
    """During a capture. `takes_sums` is whether the step needs a norm or an RMS."""
    if any(param.is_cpu for param in params):
        _refuse("parameters on the CPU", "step them outside the graph")
    if not all(map(Tensor.is_contiguous, [*params, *grads])):
        _refuse("a parameter or gradient that is not contiguous, which goes through copies", "make it contiguous")
    if takes_sums and (process_group is not None or any(map(is_distributed, params))):
        _refuse("a norm across ranks", "step outside the graph")


def refuse_cold_start() -> NoReturn:
    _refuse(
        "a step that must first allocate or convert state",
        "take one step outside the graph, with gradients for the same parameters, just before the capture",
    )


def _refuse(what: str, remedy: str) -> NoReturn:
    raise RuntimeError(f"capturable=True can't capture {what}: {remedy}.")
