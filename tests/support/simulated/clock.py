"""Works out when queued operations would end, from stated rates. It knows nothing of tensors.

An operation starts once the host has queued it and all that it waits for has ended. Those that run at once share:
kernels the GPU, copies their direction of the link, and the host's work what the copies leave of its memory.
"""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple


class Rates(NamedTuple):
    """In bytes a second. The defaults are those of an RTX 4090 on PCIe 4, with two channels of memory."""

    link: float = 25e9
    link_both_ways: float = 22e9
    """In each direction."""
    gpu_memory: float = 1000e9
    host_memory: float = 50e9
    queueing_seconds: float = 50e-6
    """That the host takes for each operation."""
    latency_seconds: float = 5e-6
    """That each operation takes beside its bytes."""


@dataclass
class _Task:
    kind: str
    seconds: float
    """That it still needs, with its resource to itself."""
    after: dict


class Clock:
    def __init__(self, rates):
        self.rates, self.now = rates, 0.0
        self.waits = 0
        """How often the host has asked to wait, whether or not it then had to."""
        self._queues, self._ended = defaultdict(deque), Counter()

    def queue(self, stream, after, kind, nbytes=0, seconds=0.0):
        """`kind` is "compute", "upload" or "download". `after` says how many operations of each stream come first."""
        self._on_host("idle", self.rates.queueing_seconds)
        rate = self.rates.gpu_memory if kind == "compute" else self.rates.link
        self._queues[stream].append(_Task(kind, seconds + nbytes / rate + self.rates.latency_seconds, after))

    def work_on_host(self, nbytes):
        self._on_host("host", nbytes / self.rates.host_memory)

    def wait(self, needed):
        self.waits += 1
        while not self._have_ended(needed):
            self._advance()

    def _on_host(self, kind, seconds):
        self._queues[self].append(_Task(kind, seconds, {}))
        while self._queues[self]:
            self._advance()

    def _have_ended(self, needed):
        return all(self._ended[stream] >= count for stream, count in needed.items())

    def _advance(self):
        """To when the next operation ends."""
        running = {own: queue[0] for own, queue in self._queues.items() if queue and self._have_ended(queue[0].after)}
        counts, rates = Counter(task.kind for task in running.values()), self.rates
        directions = ("upload" in counts) + ("download" in counts)
        link = rates.link_both_ways if directions == 2 else rates.link
        link = min(link, rates.host_memory / max(directions, 1))
        shares = {"upload": link / rates.link, "download": link / rates.link}
        shares["host"] = 1 - directions * link / rates.host_memory
        speeds = {kind: shares.get(kind, 1) / count for kind, count in counts.items()}
        ends = {
            own: task.seconds / speeds[task.kind] if speeds[task.kind] else math.inf for own, task in running.items()
        }
        elapsed = min(ends.values())
        self.now += elapsed
        for own, task in running.items():
            task.seconds -= elapsed * speeds[task.kind]
            if ends[own] == elapsed:
                self._queues[own].popleft()
                self._ended[own] += 1
