"""The private memory that saving and loading take beyond the state itself, and a checkpoint's size. Linux only.

Loading is from a memory-mapped file, whose pages the system can drop, and so are not counted.
"""

from __future__ import annotations

import argparse
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import leanadam
from benchmarks.contenders import GPT2_SHAPES, LLAMA_1B_SHAPES, make_params
from benchmarks.memory import resident, status
from benchmarks.results import report


def private_growth(action: Callable[[], object]) -> int:
    """The kernel keeps no peak of anonymous memory, so it is sampled every millisecond."""

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(status("RssAnon"))

    samples, done, watcher = [resident("RssAnon")], threading.Event(), threading.Thread(target=watch)
    watcher.start()
    try:
        action()
    finally:
        done.set()
        watcher.join()
    return max(*samples, status("RssAnon")) - samples[0]


def measure(params: list[torch.Tensor], saved: Any, loaded: Any, folder: Path) -> dict[str, Any]:
    source, file = leanadam.AdamW(params, state=saved), folder / "optimizer.pt"
    source.step()
    elements = sum(param.numel() for param in params)
    saving = private_growth(lambda: torch.save(source.state_dict(), file)) / source.memory().state_bytes
    row: dict[str, Any] = {"parameters": f"{elements / 1e6:,.0f}M", "saved": saved, "loaded": loaded}
    if saved == loaded == "int8":
        state = get_optimizer_state_dict(torch.nn.Sequential(torch.nn.ParameterList(params)), source)
        dcp.save(state, checkpoint_id=folder / "dcp")  # type: ignore[attr-defined]
        row["DCP bytes each"] = sum(path.stat().st_size for path in (folder / "dcp").iterdir()) / elements
        del state
    source.state.clear()
    target = leanadam.AdamW(params, state=loaded)
    loading = private_growth(lambda: target.load_state_dict(torch.load(file, mmap=True))) / target.memory().state_bytes
    return row | {"saving, % over": 100 * saving, "loading, % over": 100 * (loading - 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="one with 15 GB free")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is")
    rows = []
    for shapes in (GPT2_SHAPES, LLAMA_1B_SHAPES):
        params = make_params(list(shapes), torch.bfloat16)
        for saved, loaded in (("int8", "int8"), ("int4", "int4"), ("lossless_bf16", "lossless_bf16"), ("bf16", "int8")):
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:
                rows.append(measure(params, saved, loaded, Path(folder)))
    report("checkpoints", rows)


if __name__ == "__main__":
    main()
