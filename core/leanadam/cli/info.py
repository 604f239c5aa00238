"""Show versions, the instruction set, threads and devices, and the backend that each device would get, and why."""

from __future__ import annotations

import argparse
import os
import platform
import warnings
from importlib import metadata

import torch

import leanadam
from leanadam.backends import Backends
from leanadam.formats import FORMATS
from leanadam.formats.coding import Coding
from leanadam.rules import RULES
from leanadam.weights import STOCHASTIC

_PACKAGES = ("triton", "torch-npu", "transformers", "accelerate", "lightning", "pytorch-lightning", "fairseq")
_VARIABLES = ("OMP_NUM_THREADS", "LEANADAM_ISA", "LEANADAM_HOST_MEMORY_CHECK", "TRITON_INTERPRET")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> None:
    print(f"leanadam {leanadam.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print("On:", platform.platform())
    print("Beside it:", ", ".join(filter(None, map(_version, _PACKAGES))) or "none of the frameworks")
    settings = "".join(f", {name}={os.environ[name]}" for name in _VARIABLES if os.environ.get(name))
    print(f"Threads: {torch.get_num_threads()}, of {os.cpu_count()} logical cores{settings}")
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        devices += [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]
    for device in devices:
        print(f"{device}{_description(device)}: {_backend_of(device)}")


def _version(package: str) -> str | None:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return None


def _description(device: torch.device) -> str:
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return f" ({name_of(device)})" if name_of else ""


def _backend_of(device: torch.device) -> str:
    """By choosing it for an 8-bit step, as an optimizer would."""
    backends, rule, int8 = Backends("auto", None), RULES["adam"], FORMATS["int8"]
    coding = Coding(int8, STOCHASTIC, int8.block_size(None), rule.buffers[:1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        backend = backends.choose(device, rule, coding, torch.bfloat16, torch.bfloat16)
    return f"backend {backend.name}, because {backends.reason(device)}."
