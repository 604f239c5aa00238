"""The Trainer's names for bitsandbytes' and torchao's optimizers, and leanadam's class for each."""

from __future__ import annotations

from typing import Any

from leanadam_hf import under_deepspeed
from leanadam_hf.choice import choose, embeddings

BITSANDBYTES = {
    "adamw_8bit": "AdamW8bit",
    "adamw_bnb_8bit": "AdamW8bit",
    "paged_adamw_8bit": "PagedAdamW8bit",
    "paged_adamw_32bit": "PagedAdamW32bit",
    "lion_8bit": "Lion8bit",
    "lion_32bit": "Lion32bit",
    "paged_lion_8bit": "PagedLion8bit",
    "paged_lion_32bit": "PagedLion32bit",
}
TORCHAO = {"adamw_torch_4bit": "AdamW4bit", "adamw_torch_8bit": "AdamW8bit"}
NAMES = BITSANDBYTES | TORCHAO


def choose_stand_in(name: str, args: Any, model: Any, forced: dict[str, Any]) -> tuple[type, dict[str, Any]]:
    """As `choose`, for one of `NAMES`. Neither library need be installed."""
    chosen, keywords = _choose(name, args, model, forced)
    # The stock Trainer has it only in its groups, so a subclass's own groups get the default of the class.
    del keywords["weight_decay"]
    return chosen, keywords


def _choose(name: str, args: Any, model: Any, forced: dict[str, Any]) -> tuple[type, dict[str, Any]]:
    import leanadam
    from leanadam_bnb.optim import GlobalOptimManager
    from leanadam_run import for_bitsandbytes, for_torchao

    if name in TORCHAO:
        config = getattr(leanadam, f"{TORCHAO[name]}Config")()
        return choose(config, args, model, forced, for_torchao.STAND_INS[TORCHAO[name]])
    config = (leanadam.LionConfig if "lion" in name else leanadam.AdamWConfig)(
        state="int8" if "8bit" in name else "fp32", placement="auto" if "paged" in name else "device"
    )
    chosen, keywords = choose(config, args, model, forced, for_bitsandbytes.STAND_INS[BITSANDBYTES[name]])
    # As the stock Trainer does, to no effect under DeepSpeed, which steps flat copies of the parameters.
    if "8bit" in name and not under_deepspeed.config_of(args):
        for module in () if model is None else embeddings(model):
            GlobalOptimManager.get_instance().register_module_override(module, "weight", {"optim_bits": 32})
    return chosen, keywords
