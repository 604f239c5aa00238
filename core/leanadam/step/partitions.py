"""What can't be right under DeepSpeed's ZeRO, which gives each step one flat partition in place of the parameters."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from leanadam.formats import FP32
from leanadam.options.keywords import Settings
from leanadam.state.table import StateTable
from leanadam.step.batch import Options


def refuse_under_deepspeed(
    params: Iterable[Tensor], options: Options, settings: Settings, table: StateTable, clips: bool
) -> None:
    if not table.partitions.are_among(params):
        return
    zero = table.partitions.wrapper()
    whole = [each.rule.name for each in options.values() if each.rule.needs_whole_tensors]
    is_plain = settings["placement"] == "device" and all(each.storage.format is FP32 for each in options.values())
    faults = {
        f"the '{''.join(whole[:1])}' rule needs whole tensors. Use FSDP2": whole,
        "max_grad_norm or clip_grad_norm_ would see one partition. Use DeepSpeed's gradient_clipping": clips,
        "state_overrides can't find its parameters. Put them in a group with a 'state' of its own": table.overrides,
        "it takes the gradients itself. Use gradients='keep', with its offload_optimizer to move them to the host": (
            settings["gradients"] != "keep"
        ),
        "its NVMe offload takes only fp32 state. Offload the optimizer to 'cpu' instead, with placement='disk'": (
            getattr(zero, "swap_optimizer", False) and not is_plain
        ),
        "its elastic_checkpoint takes only fp32 state. Set that to false": (
            getattr(zero, "elastic_checkpoint", False) and not is_plain
        ),
    }
    if found := [fault for fault, applies in faults.items() if applies]:
        raise RuntimeError(f"DeepSpeed's ZeRO steps flat partitions, and {'. Also, '.join(found)}.")
