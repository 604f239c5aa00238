"""Bytes of state for each parameter, and the scratch that a step takes beyond them. Linux only.

Lossless state depends on its values, so it is measured on trained models.
"""

from __future__ import annotations

import argparse
import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import leanadam
from benchmarks.contenders import GPT2_SHAPES, make_params, ours
from benchmarks.results import report
from leanadam.formats import FORMATS

LOSSLESS = ("lossless", "lossless_bf16")


def status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def resident(field: str = "VmRSS") -> int:
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)  # or freed memory would hide new allocations
    return status(field)


def peak_growth(action: Callable[[], object]) -> int:
    """How far the process's resident memory rises during `action`."""
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")
    action()
    return status("VmHWM") - before


def _bytes_each(optimizer: Any) -> float:
    memory = optimizer.memory()
    return float(memory.state_bytes / sum(tensor.elements for tensor in memory.tensors))


def at_gpt2_shapes() -> list[dict[str, Any]]:
    params = make_params(list(GPT2_SHAPES), torch.float32)
    rows = []
    for state in FORMATS:
        row: dict[str, Any] = {"state": state, "on": "GPT-2 124M's shapes"}
        for backend in ("native", "torch"):
            optimizer: Any = ours(state=state, backend=backend)(params, max_grad_norm=1.0)
            bound = _bytes_each(optimizer)
            growth = peak_growth(lambda step=optimizer.step: (step(), step()))  # type: ignore[misc]
            row |= {"bytes each": f"{'at most ' * (state in LOSSLESS)}{bound:.3f}"}
            row |= {f"scratch MB, {backend}": round(max(growth - optimizer.memory().state_bytes, 0) / 1e6)}
            del optimizer
        rows.append(row)
    return rows


def on_trained_models(text: Path | None) -> list[dict[str, Any]]:
    import transformers

    from benchmarks.language_model import backward, make_model, read_words

    name = "distilbert/distilgpt2"
    words = (text or Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8-sig")
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(words, verbose=False)["input_ids"])
    runs = [
        ("the small model, 600 steps", make_model(0), read_words(text), 600, 1e-3, {}),
        (
            "distilgpt2, 60 steps",
            transformers.AutoModelForCausalLM.from_pretrained(name),
            tokens,
            60,
            5e-5,
            {"sequence": 128, "batch": 2},
        ),
    ]
    rows = []
    for label, model, ids, steps, lr, shape in runs:
        optimizer, generator = leanadam.AdamWCompressed(model.parameters(), lr=lr), torch.Generator().manual_seed(0)
        for _ in range(steps):
            backward(model, ids, generator, **shape)
            optimizer.step()
        for state in LOSSLESS:
            converted = leanadam.AdamW(model.parameters(), state=state)  # type: ignore[arg-type]
            converted.load_state_dict(optimizer.state_dict())
            rows.append({"state": state, "on": label, "bytes each": f"{_bytes_each(converted):.3f}"})
    return rows


def on_disk(folder: Path) -> list[dict[str, Any]]:
    params = make_params([(5000, 10_000)] * 10, torch.float32)
    kept = []

    def build_and_step() -> None:
        kept.append(leanadam.AdamW(params, placement="disk", offload_dir=folder))
        for _ in range(2):
            kept[0].step()

    imports = peak_growth(lambda: torch.optim.SGD([torch.zeros(1)]).step())
    growth = peak_growth(build_and_step)
    return [
        {
            "state": "none",
            "on": "what torch imports for any first optimizer",
            "bytes each": "",
            "scratch MB, native": round(imports / 1e6),
        },
        {
            "state": "fp32, on disk",
            "on": "500M parameters",
            "bytes each": f"{_bytes_each(kept[0]):.3f}",
            "scratch MB, native": round(growth / 1e6),
        },
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="WikiText-2's validation split, for the published figures")
    parser.add_argument("--offload-dir", type=Path, default=Path("build"), help="a folder with 4 GB free")
    args = parser.parse_args()
    # The disk goes first, before anything has made torch import its compiler.
    rows = on_disk(args.offload_dir) + at_gpt2_shapes() + on_trained_models(args.text)
    report("memory", rows, keep=args.text is not None)


if __name__ == "__main__":
    main()
