"""Say which configurations fit a machine, and print the line to paste. No weights are loaded."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
import textwrap
from pathlib import Path
from typing import Any

import torch
from torch import nn

from leanadam.options.checks import one_of
from leanadam.planner import OPTIMIZERS, plan_model
from leanadam.planner.lora import ALL_LINEAR
from leanadam.planner.models import Model

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_COUNT = re.compile(r"(\d*\.?\d+(?:e\+?\d+)?)\s*([kmbt]?)", re.IGNORECASE)
_REPEATS = re.compile(r"(layers?|experts|depth)$")
_MOST_REPEATS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder with a config.json, or a count of parameters such as 8B")
    parser.add_argument("--gpu", help="one GPU's name or memory, such as RTX4090 or 24GB (default: this machine's)")
    parser.add_argument("--ram", metavar="SIZE", help="the host's memory, such as 64GB (default: this machine's)")
    parser.add_argument("--gpus", type=int, default=1, metavar="N", help="more than one means FSDP2")
    parser.add_argument("--batch-size", type=int, default=1, metavar="N", help="of a micro-batch (default: 1)")
    parser.add_argument("--sequence-length", "--seq-len", type=int, default=2048, metavar="N", help="(default: 2048)")
    parser.add_argument("--no-activation-checkpointing", action="store_true")
    parser.add_argument("--dtype", default="bf16", help="of the weights: bf16 (the default), fp16 or fp32")
    parser.add_argument("--optimizer", default="lean_adamw", help=f"{' or '.join(OPTIMIZERS)} (default: lean_adamw)")
    parser.add_argument("--lora-rank", type=int, metavar="N", help="freeze the model, and train LoRA adapters")
    parser.add_argument(
        "--lora-modules", default=ALL_LINEAR, metavar="NAMES", help=f"such as q_proj,v_proj (default: {ALL_LINEAR})"
    )
    parser.add_argument("--qlora", action="store_true", help="hold the frozen model in 4 bits")
    parser.add_argument("--json", action="store_true", help="print the same as JSON, with the lines of every row")


def run(args: argparse.Namespace) -> None:
    name = (
        args.dtype.lower().removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp").replace("half", "fp16")
    )
    report = plan_model(
        _model_for(args.model.strip(), _DTYPES[one_of("--dtype", name, _DTYPES)]),
        args.gpu,
        args.ram,
        gpus=args.gpus,
        batch_size=args.batch_size,
        sequence_length=args.sequence_length,
        activation_checkpointing=not args.no_activation_checkpointing,
        optimizer=args.optimizer,
        lora_rank=args.lora_rank,
        lora_modules=args.lora_modules,
        qlora=args.qlora,
    )
    rows = [dataclasses.asdict(each) | {"lines": each.lines()} for each in report.configurations]
    whole = dataclasses.asdict(report) | {"configurations": rows, "suggested_batch_size": report.suggested_batch_size}
    print(json.dumps(whole, indent=2) if args.json else report)


def _model_for(model: str, dtype: torch.dtype) -> Model:
    path = Path(model).expanduser()
    if not path.exists() and (count := _COUNT.fullmatch(re.sub(r"_|,(?=\d{3})", "", model))):
        return Model.typical(float(count[1]) * 1000 ** " kmbt".index(count[2].lower() or " "), dtype)
    if not path.exists() and (model.startswith((".", "/", "~")) or ("/" not in model and model[:1].isdigit())):
        raise ValueError(f"{model} is neither a folder nor a count such as 1.5B.")
    return Model.of(_build(model, path), dtype)


def _build(model: str, path: Path) -> nn.Module:
    """On the meta device, from the config at `path`, or else from the hub's."""
    try:
        import transformers
    except ImportError as error:
        raise ValueError(
            "Reading a model's config needs leanadam's 'hf' extra. Or give a count, such as 8B."
        ) from error
    transformers.logging.set_verbosity_error()
    try:
        if path.exists():
            _refuse_absurd_counts(values := _read_config(path / "config.json" if path.is_dir() else path))
            config = transformers.AutoConfig.for_model(**values)
        else:
            _refuse_absurd_counts(transformers.PretrainedConfig.get_config_dict(model)[0])
            config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
        kinds = (getattr(transformers, name, None) for name in config.architectures or () if "Auto" not in name)
        fallback = (
            transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        )
        build = next(filter(None, kinds), fallback.from_config)
        with torch.device("meta"):
            module: nn.Module = build(config)
    except Exception as error:  # transformers has no one type for a config that it can't use
        reason = textwrap.shorten(getattr(error, "strerror", None) or str(error) or type(error).__name__, 200)
        raise ValueError(
            f"Can't use the config.json of {model}: {reason.rstrip('.')}. Or give a count, such as 8B."
        ) from error
    return module


def _read_config(path: Path) -> dict[str, Any]:
    config = json.loads(path.read_bytes())  # which tells the encoding by itself
    if not isinstance(config, dict) or "model_type" not in config:
        raise ValueError("it has no 'model_type'.")
    return config


def _refuse_absurd_counts(config: dict[str, Any]) -> None:
    """Building each layer and expert takes time and memory, even with no weights."""
    for key, value in config.items():
        if isinstance(value, dict):
            _refuse_absurd_counts(value)
        elif _REPEATS.search(key) and isinstance(value, int) and value > _MOST_REPEATS:
            raise ValueError(f"its {key} is {value}, and the planner takes at most {_MOST_REPEATS:,}.")
