"""Writes the files beside it, with libraries that CI doesn't install.

It needs DeepSpeed (0.20.3), lion-pytorch (0.2.5), and on the path FlashT5's `adamw_scaled.py` (catie-aq/flashT5 at
15557da; its per-tensor step is all that runs). Each file has the weights and state after three steps, and the weights
after a fourth.
"""

from pathlib import Path

import torch
from adamw_scaled import AdamWScale
from deepspeed.ops.adam import DeepSpeedCPUAdam
from lion_pytorch import Lion

from support.training import make_params, params_of, snapshot, train

SHAPES = ((9, 70), (33,))

for name, factory, dtype, options in (
    ("deepspeed", DeepSpeedCPUAdam, torch.float32, {}),
    ("flasht5", AdamWScale, torch.float32, {"correct_bias": False}),
    ("flasht5_kahan", AdamWScale, torch.bfloat16, {"kahan_sum": True, "use_state_dtype": torch.bfloat16}),
    ("lion_pytorch", Lion, torch.float32, {"betas": (0.95, 0.98)}),
):
    optimizer = train(factory(make_params(dtype, SHAPES), lr=0.02, weight_decay=0.1, **options), 3)
    saved = snapshot(optimizer)
    saved["next"] = [param.detach() for param in params_of(train(optimizer, 1, first=3))]
    torch.save(saved, Path(__file__).with_name(f"{name}.pt"))
