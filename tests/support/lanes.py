"""A stand-in for an NPU's second stream, on which a missing wait does show."""

import random
from collections import deque

from ascend_zoo.runtime.lane import Lane


class LateLane(Lane):
    """Does its work as late as a device might: when a step waits for it, or long after it was queued."""

    def __init__(self, seed):
        self.queue, self.random, self.holds = deque(), random.Random(seed), 0

    def run(self, work):
        self.queue.append(work)
        return work

    def has_passed(self, mark):
        if self.queue and self.random.random() < 0.1:
            self.queue.popleft()()
        return mark not in self.queue

    def hold_steps(self, mark):
        self.holds += mark in self.queue
        while mark in self.queue:
            self.queue.popleft()()
