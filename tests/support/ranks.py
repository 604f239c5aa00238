"""Real processes over gloo on loopback. They fork from a server that has imported torch, which saves seconds each."""

import multiprocessing
import os
import socket
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

multiprocessing.set_forkserver_preload(
    ["leanadam", "torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp", "pytest"]
)


def on_ranks(count, function, *arguments, join_group=True, start_method="forkserver"):
    """Each rank's result, in order. Without `join_group` they get torchrun's variables, and are left to join."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        details = count, port, Path(folder), join_group, function, arguments
        torch.multiprocessing.start_processes(_rank, details, count, start_method=start_method)
        return [torch.load(Path(folder) / f"{rank}.pt", weights_only=False) for rank in range(count)]


def _rank(rank, count, port, folder, join_group, function, arguments):
    torch.set_num_threads(1)
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_ADDR="127.0.0.1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if join_group:
        store = dist.FileStore(str(folder / "store"), count)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=60))
    torch.save(function(*arguments), folder / f"{rank}.pt")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
