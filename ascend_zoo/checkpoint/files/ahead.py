"""Reads tensors on other threads, in a listing's order, while earlier ones are converted and copied."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from torch import Tensor

Index = tuple[slice, ...]
THREADS = 4  # a network file system wants several reads in flight
MOST_VALUES = 16 << 20  # no further read starts while this many wait


class Read(NamedTuple):
    name: str
    part: Index
    values: int


class ReadAhead:
    def __init__(self, fetch: Callable[[str, Index], Tensor], plan: Iterable[Read] = ()) -> None:
        self.fetch, self.plan, self.pool = fetch, deque(plan), ThreadPoolExecutor(THREADS, "read")
        self.started: deque[tuple[Read, Future[Tensor]]] = deque()
        self.waiting = 0
        self.start_more()

    def start_more(self) -> None:
        while self.plan and self.waiting < MOST_VALUES:
            read = self.plan.popleft()
            self.started.append((read, self.pool.submit(self.fetch, read.name, read.part)))
            self.waiting += read.values

    def take(self, name: str, part: Index) -> Tensor:
        """A read that is not the plan's next is made on the spot."""
        if not self.started or self.started[0][0][:2] != (name, part):
            return self.fetch(name, part)
        read, future = self.started.popleft()
        self.waiting -= read.values
        self.start_more()
        return future.result()

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
