"""Steps lossless state in forked children: first on two threads, and then with less and less memory to spare.

Prints each child's outcome. With glibc's threshold for `mmap` set low, each page needs address space of its own.
"""

import contextlib
import copy
import os
import resource
import signal
from pathlib import Path

import torch

import leanadam
from support.training import make_params, train


def contents(optimizer):
    values = [*optimizer.param_groups[0]["params"], *optimizer.state_dict()["state"][0].values()]
    return [part for value in values for part in (value if isinstance(value, tuple) else [torch.as_tensor(value)])]


def leave_only(spare_bytes):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used, resource.RLIM_INFINITY))
    with contextlib.suppress(MemoryError):
        while True:
            gaps_in_the_heap.append(bytes(2**15))
    resource.setrlimit(resource.RLIMIT_AS, (used + spare_bytes, resource.RLIM_INFINITY))


def outcome(spare_bytes):
    signal.alarm(60)
    torch.set_num_threads(1)  # as any child must, before torch's own operations
    leave_only(spare_bytes)
    try:
        optimizer.step()
        name, expected = "stepped", after
    except MemoryError:
        name, expected = "unchanged", before
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    return name if all(map(torch.equal, contents(optimizer), expected)) else "torn"


gaps_in_the_heap = []
optimizer, twin = (train(leanadam.AdamWCompressed(make_params(shapes=[(600, 1024)]), cpu_threads=2), 2) for _ in "ab")
twin.step()
before, after = copy.deepcopy(contents(optimizer)), contents(twin)
for spare_bytes in (2**30, *range(9 * 2**18, 2**19, -(2**18))):
    if not (child := os.fork()):
        try:
            print(outcome(spare_bytes), flush=True)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        print("failed", flush=True)
