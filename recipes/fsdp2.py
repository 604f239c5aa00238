"""Trains under FSDP2 with 8-bit state, saves through torch.distributed.checkpoint, and resumes on any number of ranks.

torchrun --nproc-per-node 2 recipes/fsdp2.py --checkpoint run --steps 40
torchrun --nproc-per-node 3 recipes/fsdp2.py --checkpoint run --steps 80

With --replicate it does the job of DDP, under which gradients could not be offloaded.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import leanadam
from byte_model import ByteModel, batch_at, read_rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a text file (default: Python's reference manual)")
    parser.add_argument("--steps", type=int, default=40, help="in all, with those of the checkpoint")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a folder; its latest step is resumed from")
    parser.add_argument("--replicate", action="store_true", help="keep whole weights, and offload the gradients")
    args = parser.parse_args(argv)
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    rows, model = read_rows(args.text), ByteModel()
    shape = (ranks, 1) if args.replicate else (1, ranks)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh if args.replicate else mesh["shard"])
    optimizer = leanadam.AdamW8bit(
        model.parameters(), lr=3e-3, max_grad_norm=1.0, gradients="offload" if args.replicate else "keep"
    )

    def training_state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    # A checkpoint's metadata is written last, so one that was cut off is passed over.
    first = max((int(path.parent.name) for path in args.checkpoint.glob("[0-9]*/.metadata")), default=0)
    if first:
        state = training_state()
        dcp.load(state, checkpoint_id=args.checkpoint / str(first))  # type: ignore[attr-defined]
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    for step in range(first, args.steps):
        loss = model(batch_at(step, rows, size=4 * ranks)[rank::ranks].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step % 10 == 0 or step in (first, args.steps - 1)):
            print(f"step {step + 1} on {ranks} ranks: loss {loss.item():.4f}")

    if args.steps > first:
        dcp.save(training_state(), checkpoint_id=args.checkpoint / str(args.steps))  # type: ignore[attr-defined]
    if rank == 0:
        print(optimizer.memory())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
