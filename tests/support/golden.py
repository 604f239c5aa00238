"""Inputs and fingerprints for the golden files, which must be the same on every platform and torch."""

import hashlib
from pathlib import Path

import torch

FOLDER = Path(__file__).parents[1] / "checkpoint" / "golden"


def values(shape, seed, dtype):
    """Made from integers alone, since torch's random numbers may change."""
    numbers = (torch.arange(torch.Size(shape).numel()) + 7919 * seed + 1) ** 2 * 2654435761 % 65521
    return ((numbers - 32760) / 2 ** (18 + numbers % 7)).view(shape).to(dtype)


def digest(tensors):
    raw = (bytes(each.detach().flatten().view(torch.uint8).tolist()) for each in tensors)
    return hashlib.sha256(b"".join(raw)).hexdigest()


def moments_of(optimizer):
    """A fingerprint of every step count and decoded moment."""
    return digest(value for entry in optimizer.torch_state_dict()["state"].values() for value in entry.values())
