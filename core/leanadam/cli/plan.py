"""Say which configurations fit a machine, and print the line to paste. No weights are loaded."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from leanadam.choices import one_of
from leanadam.planner import plan

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_COUNT = re.compile(r"(\d*\.?\d+(?:e\+?\d+)?)\s*([kmbt]?)", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder with a config.json, or a count of parameters such as 8B")
    parser.add_argument("--gpu", required=True, metavar="SIZE", help="the memory of one GPU, such as 24GB")
    parser.add_argument("--ram", required=True, metavar="SIZE", help="the machine's memory, such as 64GB")
    parser.add_argument("--gpus", type=int, default=1, metavar="N", help="more than one means FSDP2")
    parser.add_argument("--batch-size", type=int, default=1, metavar="N", help="of a micro-batch (default: 1)")
    parser.add_argument("--sequence-length", "--seq-len", type=int, default=2048, metavar="N", help="(default: 2048)")
    parser.add_argument("--no-activation-checkpointing", action="store_true")
    parser.add_argument("--dtype", default="bf16", help="of the weights: bf16 (the default), fp16 or fp32")
    parser.add_argument("--json", action="store_true", help="print the same as JSON, with the lines of every row")


def run(args: argparse.Namespace) -> None:
    name = (
        args.dtype.lower().removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp").replace("half", "fp16")
    )
    report = plan(
        _module_for(args.model.strip()),
        args.gpu,
        args.ram,
        gpus=args.gpus,
        batch_size=args.batch_size,
        sequence_length=args.sequence_length,
        activation_checkpointing=not args.no_activation_checkpointing,
        dtype=_DTYPES[one_of("--dtype", name, _DTYPES)],
    )
    rows = [dataclasses.asdict(each) | {"lines": each.lines()} for each in report.configurations]
    print(json.dumps(dataclasses.asdict(report) | {"configurations": rows}, indent=2) if args.json else report)


def _module_for(model: str) -> nn.Module:
    path = Path(model).expanduser()
    if not path.exists() and (count := _COUNT.fullmatch(re.sub(r"_|,(?=\d{3})", "", model))):
        return _typical_transformer(float(count[1]) * 1000 ** " kmbt".index(count[2].lower() or " "))
    if not path.exists() and (model.startswith((".", "/", "~")) or ("/" not in model and model[:1].isdigit())):
        raise ValueError(f"{model} is neither a folder nor a count such as 1.5B.")
    try:
        import transformers
    except ImportError as error:
        raise ValueError(
            "Reading a model's config needs leanadam's 'hf' extra. Or give a count, such as 8B."
        ) from error
    transformers.logging.set_verbosity_error()
    try:
        if path.exists():
            config = transformers.AutoConfig.for_model(**_read_config(path / "config.json" if path.is_dir() else path))
        else:
            config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
        kinds = (getattr(transformers, name, None) for name in config.architectures or () if "Auto" not in name)
        fallback = (
            transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        )
        build = next(filter(None, kinds), fallback.from_config)
        with torch.device("meta"):
            module: nn.Module = build(config)
    except Exception as error:  # transformers has no one type for a config that it can't use
        reason = (getattr(error, "strerror", None) or str(error) or type(error).__name__).strip().splitlines()[0]
        raise ValueError(f"Can't use the config.json of {model}: {reason:.200} Or give a count, such as 8B.") from error
    return module


def _read_config(path: Path) -> dict[str, Any]:
    config = json.loads(path.read_bytes())  # which tells the encoding by itself
    if not isinstance(config, dict) or "model_type" not in config:
        raise ValueError("it has no 'model_type'.")
    return config


def _typical_transformer(count: float) -> nn.Module:
    """Of about that many parameters, with a Llama's proportions."""
    if not 1e6 <= count <= 1e13:
        raise ValueError(f"A count of {count:,.0f} parameters is not a model's: write it as 125M or 8B.")
    width = max(round((count * 9) ** (1 / 3) / 128), 1) * 128
    vocabulary = min(128256, int(count / 7 / width))
    inner = count - 2 * vocabulary * width
    layers = max(round(inner / (13 * width**2)), 1)
    rows = round(inner / layers / width / 4)
    with torch.device("meta"):
        stack = nn.ModuleList(nn.Sequential(*(nn.Linear(width, rows, False) for _ in range(4))) for _ in range(layers))
        return nn.Sequential(nn.Embedding(vocabulary, width), stack, nn.Linear(width, vocabulary, False))
