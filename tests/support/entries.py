"""An optimizer with one parameter, whose entry a test edits."""

import torch

import leanadam
from support.training import make_params, params_of, train

SHAPE = (24, 256)
MOMENTS = ("exp_avg", "exp_avg_sq")


def built(state="int8", dtype=torch.float32, steps=3, **options):
    optimizer = train(leanadam.AdamW(make_params(dtype, [SHAPE]), state=state, **options), steps)
    (param,) = params_of(optimizer)
    return optimizer, param, optimizer.state[param]
