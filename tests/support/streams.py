"""A stand-in for an NPU's second stream, on which a missing wait does show."""

import random
from collections import deque

from ascend_zoo.runtime.device import CopyStream


class LateStream(CopyStream):
    """Does its work as late as a device might: when a step waits for it, or long after it was queued."""

    def __init__(self, seed, haste=0.1):
        """`haste` is the chance that some work ends when the host asks."""
        self.queue, self.random, self.haste, self.holds = deque(), random.Random(seed), haste, 0

    def run(self, work):
        self.queue.append(work)
        return work

    def is_done(self, event):
        if self.queue and self.random.random() < self.haste:
            self.queue.popleft()()
        return event not in self.queue

    def make_steps_wait(self, event):
        self.holds += event in self.queue
        while event in self.queue:
            self.queue.popleft()()


def note_calls(events, owner, **names):
    """From now on, each call of one of the owner's methods appends its given name to `events`."""

    def noting(method, name):
        return lambda *arguments: events.append(name) or method(*arguments)

    for method, name in names.items():
        setattr(owner, method, noting(getattr(owner, method), name))
