"""Trains under DeepSpeed's ZeRO-Offload with 8-bit state: a quarter of the host memory that fp32 moments take.

torchrun --nproc-per-node 2 recipes/zero_offload.py --checkpoint run --steps 20
torchrun --nproc-per-node 2 recipes/zero_offload.py --checkpoint run --steps 40
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import deepspeed
import torch

import leanadam
import leanadam_fairseq  # noqa: F401  DeepSpeed imports fairseq if it is installed, which fails without this
from byte_model import ByteModel, batch_at, read_rows

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 1.0,
    "zero_optimization": {
        "stage": 2,
        "offload_optimizer": {"device": "cpu"},
        "reduce_bucket_size": 2**22,
        "allgather_bucket_size": 2**22,
    },
    # With these two, DeepSpeed steps the optimizer that it is given.
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a text file (default: Python's reference manual)")
    parser.add_argument("--steps", type=int, default=20, help="in all, with those of the checkpoint")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a folder; its latest step is resumed from")
    args = parser.parse_args(argv)
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    torch.manual_seed(0)
    # A rank's partition gets 8-bit state if it has at least 2**20 elements.
    rows, model = read_rows(args.text), ByteModel(depth=6 * ranks)
    # ZeRO flattens each group. In a group of their own, the biases and norms keep fp32 state.
    groups: list[dict[str, Any]] = [
        {"params": [param for param in model.parameters() if param.ndim > 1]},
        {"params": [param for param in model.parameters() if param.ndim == 1], "weight_decay": 0.0},
    ]
    # The partitions are on the host, so the step runs there. torchrun would leave it one thread.
    threads = max((os.cpu_count() or 1) // int(os.environ["LOCAL_WORLD_SIZE"]), 1)
    optimizer = leanadam.AdamW8bit(groups, lr=1e-3, cpu_threads=threads)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]

    if (args.checkpoint / "latest").exists():
        engine.load_checkpoint(args.checkpoint)
    first = engine.global_steps
    for step in range(first, args.steps):
        loss = engine(batch_at(step, rows, size=2 * ranks)[rank::ranks].to(engine.device))
        engine.backward(loss)
        engine.step()
        if rank == 0 and (step % 10 == 0 or step in (first, args.steps - 1)):
            print(f"step {step + 1} on {ranks} ranks: loss {loss.item():.4f}")

    if args.steps > first:
        engine.save_checkpoint(args.checkpoint)
    if rank == 0:
        print(optimizer.memory())


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
