"""A small network and its data, for tests that need a real backward pass."""

import torch
from torch import nn

from support.training import randn


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.Tanh(), nn.Linear(96, 64))


def batches(count=8):
    return torch.utils.data.DataLoader(randn((4 * count, 64), 0), batch_size=4)
