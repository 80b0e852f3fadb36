"""The order in which one thread's tasks run. A task is a call that computes values in device memory."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

import torch

from virtual_npu import driver

Task = Callable[[], object]
BLOCKED = object()  # what a task returns when it cannot run yet


class Stream(threading.local):
    def __init__(self) -> None:
        self.flags = driver.flags()
        self.recordings: list[list[Task]] = []  # the capture, then any task group open within it
        self.backlog: deque[Task] = deque()  # a blocked task and everything issued after it

    def submit(self, task: Task) -> None:
        if self.recordings:
            self.recordings[-1].append(task)
        elif self.backlog:
            self.backlog.append(task)
        else:
            task()

    def run(self, tasks: Iterable[Task] = ()) -> None:
        """Run the backlog and then `tasks`, as far as the first that is blocked."""
        backlog = self.backlog
        backlog.extend(tasks)
        try:
            with torch.inference_mode(), torch._C.DisableTorchFunction():
                while backlog and backlog[0]() is not BLOCKED:
                    backlog.popleft()
        except BaseException:
            backlog.clear()
            raise
        finally:
            self.flags.stalled = bool(backlog)


stream = Stream()
