"""A plain PyTorch loop with 8-bit state, bf16 weights, clipping, and a checkpoint to resume from."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

import leanadam
from byte_model import ByteModel, batch_at, read_rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file (default: Python's reference manual)")
    parser.add_argument("--steps", type=int, default=200, help="in all, with those of the checkpoint")
    parser.add_argument("--checkpoint", type=Path, help="written at the end, and resumed from if it exists")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    rows, model = read_rows(args.text), ByteModel().to(device, torch.bfloat16)
    optimizer = leanadam.AdamW8bit(model.parameters(), lr=3e-3, max_grad_norm=1.0)

    first = 0
    if args.checkpoint and args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location="cpu", mmap=True, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved.pop("step")
        del saved  # which maps the file that is about to be replaced

    for step in range(first, args.steps):
        loss = model(batch_at(step, rows).to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 or step + 1 == args.steps:
            print(f"step {step + 1}: loss {loss.item():.4f}")

    print(optimizer.memory())
    if args.checkpoint:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": max(first, args.steps)}
        args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, partial := args.checkpoint.with_suffix(".partial"))
        partial.replace(args.checkpoint)


if __name__ == "__main__":
    main()
