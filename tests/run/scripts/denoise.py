"""Trains a denoiser under accelerate, in the manner of diffusers' examples. It knows nothing of leanadam."""

import argparse
import os

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", required=True)
parser.add_argument("--use_8bit_adam", action="store_true")
parser.add_argument("--max_train_steps", type=int, default=12)
parser.add_argument("--checkpointing_steps", type=int, default=6)
parser.add_argument("--resume_from_checkpoint")
args = parser.parse_args()

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
set_seed(0)
unet = torch.nn.Sequential(
    torch.nn.Conv2d(4, 32, 3, padding=1),
    torch.nn.GroupNorm(4, 32),
    torch.nn.SiLU(),
    torch.nn.Conv2d(32, 32, 3, padding=1),
    torch.nn.SiLU(),
    torch.nn.Conv2d(32, 4, 3, padding=1),
)

if args.use_8bit_adam:
    try:
        import bitsandbytes as bnb
    except ImportError:
        raise ImportError("--use_8bit_adam needs bitsandbytes.") from None
    optimizer_class = bnb.optim.AdamW8bit
else:
    optimizer_class = torch.optim.AdamW
optimizer = optimizer_class(unet.parameters(), lr=2e-3, betas=(0.9, 0.999), weight_decay=1e-2, eps=1e-8)
lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 10))
unet, optimizer, lr_scheduler = accelerator.prepare(unet, optimizer, lr_scheduler)

global_step = 0
if args.resume_from_checkpoint:
    accelerator.load_state(args.resume_from_checkpoint)
    global_step = int(args.resume_from_checkpoint.rsplit("-", 1)[1])

while global_step < args.max_train_steps:
    with accelerator.accumulate(unet):
        latents, noise = torch.randn(4, 4, 1, 1), torch.randn(4, 4, 8, 8)
        accelerator.backward(torch.nn.functional.mse_loss(unet(latents + noise), noise))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        lr_scheduler.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        global_step += 1
        if global_step % args.checkpointing_steps == 0:
            accelerator.save_state(os.path.join(args.output_dir, f"checkpoint-{global_step}"))
accelerator.end_training()
