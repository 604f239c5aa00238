"""Streams that do their work as late as the waits allow, and in an order that is as unhelpful as they allow."""

import contextlib
import random
import sys
from collections import deque
from typing import NamedTuple


class Operation(NamedTuple):
    stream: "Stream"
    number: int
    kind: str
    after: dict
    """For each stream, how many of its operations must have run before this one."""
    run: object


class Timeline:
    def __init__(self):
        self.streams, self.log = [], []
        self.ignored_site = None
        self.random = random.Random(0)
        self.host_has_seen = {}
        self.default = self.current = Stream(timeline=self)

    def finish(self, needed):
        """Runs what `needed` names and nothing more, always preferring the same few streams."""
        order = self.random.sample(list(needed), len(needed))
        while waiting := [stream for stream in order if stream.done < needed[stream]]:
            stream = next(each for each in waiting if all(s.done >= n for s, n in each.queue[0].after.items()))
            stream.done += 1
            stream.queue.popleft().run()
        self.host_has_seen = _latest(self.host_has_seen, needed)

    def synchronize(self):
        self.finish({stream: stream.queued for stream in self.streams})
        self.streams = [self.default]
        self.host_has_seen = {}

    def ignores_wait(self):
        """Whether the line of a placement that is waiting is the one whose wait is to be left out."""
        frame = sys._getframe(2)
        if not frame.f_code.co_filename.endswith("placement/device.py"):
            return False
        site = f"{frame.f_back.f_code.co_filename.rpartition('/')[2]}:{frame.f_back.f_lineno}"
        return site == self.ignored_site


class Stream:
    def __init__(self, device=None, timeline=None):
        self.timeline = timeline or TIMELINE
        self.queue, self.queued, self.done, self.after = deque(), 0, 0, {}

    def submit(self, kind, run):
        if self not in self.timeline.streams:
            self.timeline.streams.append(self)
        self.after = _latest(self.after, self.timeline.host_has_seen)
        operation = Operation(self, self.queued, kind, self.after, run)
        self.queue.append(operation)
        self.timeline.log.append(operation._replace(run=None))
        self.queued += 1

    def record_event(self):
        return Event(_latest(self.after, {self: self.queued}))

    def wait_event(self, event):
        if not self.timeline.ignores_wait():
            self.after = _latest(self.after, event.after)

    def synchronize(self):
        self.timeline.finish(self.record_event().after)


class Event(NamedTuple):
    after: dict

    def synchronize(self):
        if not TIMELINE.ignores_wait():
            TIMELINE.finish(self.after)


def _latest(first, second):
    return first | {stream: max(count, first.get(stream, 0)) for stream, count in second.items()}


@contextlib.contextmanager
def on_stream(stream):
    before, TIMELINE.current = TIMELINE.current, stream
    try:
        yield
    finally:
        TIMELINE.current = before


TIMELINE = Timeline()
